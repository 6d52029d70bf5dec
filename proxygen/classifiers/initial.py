"""The classifier that a training starts from: new or another's, by name or from outside code."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from proxygen.attacks.threat import Threat
from proxygen.backend import first_weights
from proxygen.classifiers.classifier import Classifier
from proxygen.classifiers.frozen import foldable_pairs
from proxygen.classifiers.heads import fit_head
from proxygen.classifiers.loading import (
    classifier_digest,
    code_identity,
    ledger_of,
    load,
    neighbours_digest,
    note_path,
)
from proxygen.classifiers.pretrained import hub_id
from proxygen.classifiers.state_dicts import read_weights, unwrapped
from proxygen.classifiers.trained import described, is_outside, new_classifier
from proxygen.classifiers.user_code import copied, from_code, is_code
from proxygen.errors import Refused
from proxygen.noise import derive_seed
from proxygen.progress import log
from proxygen.settings.parsing import Given
from proxygen.settings.training import ClassifierTraining
from proxygen.store import files
from proxygen.store.cache import local_copy
from proxygen.store.dataset import Dataset
from proxygen.store.folder import Folder
from proxygen.store.ledger import Ledger
from proxygen.store.splits import RealData, Subset


@dataclass(frozen=True)
class Init:
    """The classifier whose weights a training starts from, if there is one."""

    model: Classifier | None = None
    digest: str | None = None
    ledger: Ledger = field(default_factory=Ledger)

    def data_seed(self, seed: int) -> int:
        """A run that goes on from another must not see that one's batches again."""
        return derive_seed(seed, self.digest) if self.digest else seed


def with_init[Declared: ClassifierTraining](
    settings: Declared, dataset: Dataset, started: Folder | None
) -> tuple[Declared, Init]:
    arch, reference = settings.arch, settings.init
    # The first release took no notice of a tag, and a run must go on as it began.
    if arch and not (started and "init" not in started.fingerprint) and hub_id(arch):
        if reference:
            raise Refused(f"--arch {arch} names weights, and so does --init. Leave out one.")
        reference, arch = "timm:" + arch.removeprefix("timm:"), None
    if not reference:
        return settings, Init()
    with first_weights(0):  # a plug-in's may be partly random
        is_bare = Path(reference).suffix in (".pt", ".pth", ".safetensors") and not Folder.find(
            Path(reference).parent
        )
        if arch and is_code(arch) and is_bare:
            model = _with_state_dict(_own_network(arch, dataset), reference)
        else:
            model = load(reference, arch, to_train=True)
    if arch and arch != model.arch and not (is_code(arch) and (model.folder or is_bare)):
        raise Refused(f"{reference} has a network of its own. Leave out --arch {arch}.")
    digest = files.digest([classifier_digest(model), neighbours_digest([model])])
    settings = replace(settings, init=reference, arch=model.arch)
    return settings, Init(model, digest, ledger_of([model]))


def initial_classifier(
    settings: ClassifierTraining, data: RealData, threat: Threat | None, init: Classifier | None
) -> Classifier:
    """`init` is used up."""
    dataset = data.dataset
    shape, classes = dataset.shape, dataset.require_classes()
    with first_weights(settings.seed):
        if init:
            model = _from_init(init, settings, dataset, threat)
        elif settings.arch and is_code(settings.arch):
            model = _outside(_own_network(settings.arch, dataset), dataset, threat)
        else:
            assert settings.arch
            # Centring would move that network's ramp.
            centred = settings.centre and not settings.arch.startswith("strokes")
            mean = _mean_pixel(data.train) if centred else None
            model = new_classifier(settings.arch, shape, classes, threat, mean=mean)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d) and settings.batchnorm_momentum:
            layer.momentum = settings.batchnorm_momentum
    return model


def _mean_pixel(images: Subset) -> float:
    return round(float(images.drawn(256, key=0).pixels.mean()) / 255, 2)


def _own_network(arch: str, dataset: Dataset) -> Classifier:
    wanted = dataset.require_classes().count
    own = from_code(arch, shape=dataset.shape, classes=wanted).eval()
    own.classes = own.shape = None
    if (count := own.inspect(dataset.shape, dataset.name).count) != wanted:
        raise Refused(
            f"{own.name} gives {count} logits, and {dataset.name} has {wanted} classes. "
            "Size its last layer by `classes`."
        )
    own.arch = _noted(own, "arch", arch)
    return own


def _with_state_dict(own: Classifier, reference: str) -> Classifier:
    """Only its last layer may be of another size, and then stays new."""
    weights, mine = read_weights(local_copy(Path(reference)), reference), own.network.state_dict()
    names = {unwrapped(name): name for name in mine}
    if odd := sorted(names.keys() ^ weights.keys()):
        raise Refused(f"{reference} is not of {own.name}: only one of them has {odd[0]}.")
    other = [names[key] for key in names if weights[key].shape != mine[names[key]].shape]
    if other and (other != list(mine)[-len(other) :] or len(other) > 2):
        raise Refused(f"{reference} is not of {own.name}: {other[0]} has another shape.")
    fitting = {name: weights[key] for key, name in names.items() if name not in other}
    own.network.load_state_dict(mine | fitting)
    own.new_weights = [f"network.{name}" for name in other]
    return own


def _from_init(
    init: Classifier, settings: ClassifierTraining, dataset: Dataset, threat: Threat | None
) -> Classifier:
    assert settings.init
    if init.graph_files:
        raise Refused(f"{init.name} is a graph for inference. Start from the folder of its run.")
    init.shape = None  # most networks take any size
    init.inspect(dataset.shape, dataset.name)
    new = fit_head(init.requires_grad_(True), dataset.shape, dataset.require_classes())
    if new := new or init.new_weights:
        log.info(f"{settings.init} has other classes, so its last layer starts anew.")
    if not (model := _by_name(init, dataset, threat)):
        if not (init.arch and is_outside(init.arch)):
            init.arch = _noted(init, "init", settings.init)
        model = _outside(init, dataset, threat)
    model.new_weights = new
    return model


@torch.no_grad()
def _by_name(init: Classifier, dataset: Dataset, threat: Threat | None) -> Classifier | None:
    """The same function from its network's name alone, which a timm config may add to."""
    with suppress(RuntimeError, AssertionError):
        if init.arch and not is_outside(init.arch):
            shape, classes = dataset.shape, dataset.require_classes()
            model = new_classifier(init.arch, shape, classes, threat, init.preprocessing)
            model.load_state_dict(init.state_dict())
            images = torch.rand(2, *shape)
            torch.testing.assert_close(model.eval()(images), init(images))
            return model
    return None


def _noted(model: Classifier, kind: str, reference: str) -> str:
    """The network's `arch`. This machine remembers where its code is, to train it further."""
    arch = code_identity(model)
    if not isinstance(reference, Given):
        file, _, function = reference.rpartition(":")
        if is_code(reference):
            reference = f"{Path(file).resolve()}:{function}"
        elif Path(reference).exists():
            reference = str(Path(reference).resolve())
        with suppress(OSError):  # several ranks write the same
            files.write_if_changed(note_path(arch), json.dumps([kind, reference]).encode())
    return arch


def _outside(own: Classifier, dataset: Dataset, threat: Threat | None) -> Classifier:
    """Given the fast path of our own networks, as far as its code allows."""
    network, shape = copied(own.network, own.name), dataset.shape  # as training will copy it
    if not any(each.requires_grad for each in network.parameters()):
        raise Refused(f"{own.name} has no weights to train.")
    assert own.arch
    model = described(
        network, own.preprocessing, own.arch, shape, dataset.require_classes(), threat
    )
    model.name, model.accepts_channels_last = own.name, False
    model.eval().inspect(shape, dataset.name)
    images = torch.rand(2, *shape)
    model.foldable = foldable_pairs(model, images)
    _try_channels_last(model, images)
    return model


@torch.no_grad()
def _try_channels_last(model: Classifier, images: Tensor) -> None:
    with first_weights(0):
        expected = model(images)
    trial = copied(model, model.name).to(memory_format=torch.channels_last)
    assert isinstance(trial, Classifier)
    trial.accepts_channels_last = True
    for trial.views_copy in (False, True):
        with suppress(RuntimeError, AssertionError), first_weights(0):
            logits = trial(images.contiguous(memory_format=torch.channels_last))
            torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3)
            model.accepts_channels_last, model.views_copy = True, trial.views_copy
            return
