"""The classifiers that proxygen trains, and the files in which it keeps them."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from proxygen.attacks.threat import Threat
from proxygen.classifiers import architectures, graph
from proxygen.classifiers.classifier import Classifier, Preprocessing
from proxygen.errors import Refused
from proxygen.progress import log
from proxygen.settings.training import ARCHITECTURES
from proxygen.store import files
from proxygen.store.classes import Classes
from proxygen.store.folder import Folder
from proxygen.store.records import Shape

DESCRIPTION = "model.json"
BEST, LAST = "model.safetensors", "last.safetensors"

_MEAN, _STD = 0.5, 0.25
# timm's networks shrink their input 32 times, and would leave one pixel of a 32×32 image.
_TIMM_SIDE, _TIMM_MAX_ENLARGEMENT = 128, 4


def new_classifier(
    arch: str,
    shape: Shape,
    classes: Classes,
    threat: Threat | None,
    preprocessing: Preprocessing | None = None,
    *,
    mean: float | None = None,
) -> Classifier:
    """One of the networks that have a name."""
    # Three means make grey images colour.
    inputs = shape._replace(
        channels=max(shape.channels, len(preprocessing.mean) if preprocessing else 1)
    )
    network, size = architectures.build(arch, inputs, classes.count), None
    if network is None:
        network, size = _timm_network(arch.removeprefix("timm:"), inputs, classes.count)
    preprocessing = preprocessing or Preprocessing([_MEAN if mean is None else mean], [_STD], size)
    return described(network, preprocessing, arch, shape, classes, threat)


def described(
    network: nn.Module,
    preprocessing: Preprocessing,
    arch: str,
    shape: Shape,
    classes: Classes,
    threat: Threat | None,
) -> Classifier:
    model = Classifier(
        network, preprocessing, name=arch, classes=classes, shape=shape, threat=threat
    )
    model.arch = arch
    model.definition = {
        "arch": arch,
        "shape": shape,
        "classes": classes.to_json(),
        "preprocessing": preprocessing.to_json(),
        "threat": threat and asdict(threat),
    }
    return model


def is_outside(arch: str) -> bool:
    """A network with no name goes by its code, as in "build in 3fa2…"."""
    return " in " in arch


def is_own_network(arch: str | None) -> bool:
    """Only these are known to do the same at every call, and to compile for any batch."""
    return arch is not None and not is_outside(arch) and not arch.startswith("timm:")


def _timm_network(name: str, shape: Shape, classes: int) -> tuple[nn.Module, list[int]]:
    import timm  # slow to import, and most runs do without it

    # Only a registered name: timm would follow other strings to the Hub or to a folder.
    if ":" in name or not timm.is_model(name):
        raise Refused(
            f"--arch must be {ARCHITECTURES}, a timm model or file.py:function, not {name!r}."
        )
    network = timm.create_model(name, num_classes=classes, in_chans=shape.channels)
    config: Any = network.pretrained_cfg
    if config.get("fixed_input_size"):
        return network, list(config["input_size"][1:])
    enlargement = max(1, min(_TIMM_MAX_ENLARGEMENT, _TIMM_SIDE // min(shape[1:])))
    return network, [side * enlargement for side in shape[1:]]


def to_model_files(
    model: Classifier, best: dict[str, Tensor], last: dict[str, Tensor]
) -> dict[str, bytes]:
    weights = {BEST: safetensors.torch.save(best), LAST: safetensors.torch.save(last)}
    return description_files(model) | weights


def description_files(model: Classifier) -> dict[str, bytes]:
    """All that it takes to rebuild the model, but for its weights."""
    assert model.arch and model.shape
    contents = {DESCRIPTION: files.to_json(model.definition | {"noise_sigma": model.noise_sigma})}
    if model.graph_files or not is_outside(model.arch):
        return contents | model.graph_files
    try:
        return contents | graph.capture(model, model.shape)
    except Exception as error:  # the tracer's errors share no narrower base
        log.warning(
            f"{model.name} cannot be stored as a graph ({str(error).strip().splitlines()[0]}), "
            "so the model will need that code to load."
        )
        return contents


@dataclass(frozen=True)
class Saved:
    """A classifier as its files have it."""

    name: str
    contents: dict[str, bytes]  # from `description_files`
    weights: dict[str, Tensor]
    folder: Folder | None = None

    @classmethod
    def in_folder(cls, path: Path) -> Self:
        """A folder's best weights, or the weights file in it that `path` names."""
        in_folder = path.name in (BEST, LAST) and not Folder.find(path)
        folder = Folder.open(path.parent if in_folder else path, "train", "fit classifier")
        (receipt,) = folder.require_finished()
        names = receipt.files.keys() & {DESCRIPTION, graph.GRAPH, graph.CONSTANTS}
        weights = safetensors.torch.load(folder.read(receipt, path.name if in_folder else BEST))
        return cls(str(path), {name: folder.read(receipt, name) for name in names}, weights, folder)

    @cached_property
    def description(self) -> dict[str, Any]:
        return dict(json.loads(self.contents[DESCRIPTION]))

    @property
    def arch(self) -> str:
        return str(self.description["arch"])

    @property
    def shape(self) -> Shape:
        return Shape(*self.description["shape"])

    @property
    def classes(self) -> Classes:
        classes = Classes.from_json(self.description["classes"])
        assert classes
        return classes

    def restore(self, network: nn.Module | None = None) -> Classifier:
        """`network` is one like it, from its own code. Otherwise it is built by name or graph."""
        description = self.description
        threat = description["threat"] and Threat(**description["threat"])
        preprocessing = Preprocessing(**description["preprocessing"])
        facts = self.arch, self.shape, self.classes, threat
        if network is not None:
            model = described(network, preprocessing, *facts)
            model.accepts_channels_last = False
        elif is_outside(self.arch):
            if graph.GRAPH not in self.contents:
                raise Refused(f"{self.name} needs its network's code. Give the folder of its run.")
            model = described(graph.Graph(self.contents, self.weights), Preprocessing(), *facts)
            model.graph_files = {
                name: self.contents[name] for name in (graph.GRAPH, graph.CONSTANTS)
            }
        else:
            with torch.random.fork_rng([]):
                model = new_classifier(*facts, preprocessing)
        model.name, model.folder = self.name, self.folder
        model.definition, model.noise_sigma = description, description["noise_sigma"]
        try:
            if self.weights:
                model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise Refused(f"The weights of {self.name} do not fit that network: {error}") from None
        return model
