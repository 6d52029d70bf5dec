from collections.abc import Iterator
from contextlib import ExitStack

from torch import Tensor, nn

from proxygen.errors import Refused
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting

_ACTIVATIONS = (nn.ReLU, nn.SiLU, nn.GELU, nn.ReLU6, nn.Hardswish)


class DropoutSchedule(Method):
    """Vivek and Babu 2020: FGSM training under dropout after every activation, which fades away."""

    name = "dropout-schedule"
    compilable = False  # it hooks into the network
    probability: float = setting("Dropout at the first step.", default=0.5, at_least=0, below=1)
    duration: float = setting(
        "The share of steps in which it falls to 0.", default=0.5, above=0, at_most=1
    )

    def start(self, learner: Learner) -> None:
        if not any(isinstance(module, _ACTIVATIONS) for module in learner.model.modules()):
            raise Refused(f"{learner.model.name} has no activation modules to put dropout after.")

    def phase(self, learner: Learner) -> None:
        return None

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        keep = 1 - self.probability * max(0, 1 - learner.progress / self.duration)

        def drop(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            # Whole channels after a convolution.
            shape = (output.shape[1], 1, 1) if output.ndim == 4 else output.shape[1:]
            return output * (batch.uniform(*shape) < keep) / keep

        with ExitStack() as hooks:
            for module in learner.model.modules():
                if keep < 1 and isinstance(module, _ACTIVATIONS):
                    hooks.enter_context(module.register_forward_hook(drop))
            attacked = learner.step_from(batch.images, batch, learner)
            loss = batch.backward(learner.loss(attacked, batch))
        yield loss
