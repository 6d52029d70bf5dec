"""What the fast path leaves eager, and whether half precision weakens the training attack.

python -m benchmarks.fast_path MODEL --data cifar10
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

import proxygen
from benchmarks import inputs
from benchmarks.cases import DEVICE
from proxygen.backend import Backend, choose_device, measuring
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner
from proxygen.ranks import Ranks
from proxygen.sources.loader import open_real
from proxygen.training.step import Step

_COMPILED = ("Torch-Compiled Region", "CompiledFunctionBackward", "aten::")
# These only describe or reserve memory, and so launch nothing.
_FREE = {"alias", "as_strided", "detach", "detach_", "empty", "expand", "lift_fresh", "permute"}
_FREE |= {"select", "slice", "to", "unbind", "view"}


def eager_operations(**settings):
    """The operations outside compiled code in the last step of a short `train`."""
    take, found = Step.__call__, Counter()

    def is_eager(event):
        parent = event.cpu_parent
        return parent is None or (not parent.name.startswith(_COMPILED) and is_eager(parent))

    def profiled(step, loaded):
        if step.state.step < step.recipe.steps - 1:
            return take(step, loaded)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            take(step, loaded)
        names = [event.name for event in profile.events() if is_eager(event)]
        return found.update(name[6:] for name in names if name.startswith("aten::"))

    with mock.patch.object(Step, "__call__", profiled):
        proxygen.train(**{"steps": 3, "batch_size": 8, "validation_count": 2} | settings)
    return Counter({name: count for name, count in found.items() if name not in _FREE})


def attack_strength(model, pixels, labels, backend):
    """The float32 accuracy and loss on what the training attack finds, from the same starts."""
    learner, generator, logits = Learner(model, backend, model.threat), torch.Generator(DEVICE), []
    for first in range(0, len(pixels), 100):
        images, truth = backend.images(pixels[first : first + 100]), labels[first : first + 100]
        batch = Batch(images, truth, None, None, len(images), generator, Ranks())
        attacked = learner.pgd(batch)
        with torch.no_grad(), measuring():
            logits.append(model(attacked))
    logits = torch.cat(logits)
    loss = torch.nn.functional.cross_entropy(logits, labels)
    return f"accuracy {(logits.argmax(1) == labels).float().mean():.2%}, loss {loss:.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        real = inputs.random_shards(Path(scratch), 100)
        for compiled in (False, True):
            out = f"{scratch}/{compiled}"
            counts = eager_operations(real=real, arch="resnet18", compile=compiled, out=out)
            print(f"ResNet-18, {compiled=}: {counts.total():,} eager, {counts.most_common(20)}")

    device = choose_device(DEVICE)
    pixels, labels = open_real(options.data).validation.first(1000)
    for backend in (Backend(device), Backend(device, torch.bfloat16, compiled=True)):
        model, truth = proxygen.load_classifier(options.model), backend.tensor(labels)
        print(f"PGD-10 on {backend}: {attack_strength(model, pixels, truth, backend)}")
