"""RobustBench's files for the WideResNet and ResNet-18 families, read and written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from proxygen.attacks.threat import Threat
from proxygen.classifiers.architectures import Block, PreActBlock
from proxygen.classifiers.classifier import Classifier, Preprocessing
from proxygen.classifiers.state_dicts import read_weights
from proxygen.classifiers.trained import new_classifier
from proxygen.errors import Refused
from proxygen.progress import log
from proxygen.store.classes import Classes
from proxygen.store.records import Shape

SHAPE = Shape(3, 32, 32)
_THREATS = {"Linf": Threat("linf", 8 / 255), "L2": Threat("l2", 0.5)}


@dataclass(frozen=True)
class _Family:
    """Their names for our layers that have weights, in our order."""

    stem: str
    block: str  # of a stage that counts from 0 or from 1, and a number in it
    inner: str
    head: str


_WIDE = _Family("conv1", "block{1}.layer.{2}", "bn1 conv1 bn2 conv2 convShortcut", "bn1 fc")
_PREACT = _Family("conv1", "layer{1}.{2}", "bn1 conv1 bn2 conv2 shortcut.0", "bn linear")
_FAMILIES = {
    "wrn": _WIDE,
    "wrn-deepmind": _Family(
        "init_conv",
        "layer.{0}.block.{2}",
        "batchnorm_0 conv_0 batchnorm_1 conv_1 shortcut",
        "batchnorm logits",
    ),
    "preact-resnet18": _PREACT,
    "preact-resnet18-wong": replace(_PREACT, head="linear"),
    "preact-resnet18-deepmind": _Family(
        "conv_2d",
        "layer_{0}.{2}",
        "batchnorm_0 conv_2d_1 batchnorm_1 conv_2d_2 shortcut",
        "batchnorm logits",
    ),
    "resnet18": _Family(
        "conv1 bn1", "layer{1}.{2}", "conv1 bn1 conv2 bn2 shortcut.0 shortcut.1", "linear"
    ),
}

# Most files do not hold their normalisation. These are by the start of a name, and classes.
_CIFAR10 = Preprocessing([0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616])
_CIFAR100 = Preprocessing([0.5070752, 0.4865489, 0.4409178], [0.2673343, 0.2564385, 0.2761505])
_CENTRED = Preprocessing([0.5], [0.5])
_DEEPMIND = {10: _CIFAR10, 100: Preprocessing([0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762])}
_NORMALISED = {
    "Augustin2020": {
        10: Preprocessing([0.4913998, 0.4821586, 0.4465309], [0.2470323, 0.2434852, 0.2615878])
    },
    "Chen2020Efficient": {
        10: _CIFAR10,
        100: Preprocessing([0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]),
    },
    "Ding2020MMA": {10: Preprocessing(standardised=True)},
    "Hendrycks2019Using": {10: _CENTRED, 100: _CENTRED},
    "Hendrycks2020AugMix": {10: _CENTRED, 100: _CENTRED},
    "Kireev2021": {10: _CIFAR10},
    "Modas2021": {10: _CENTRED, 100: _CENTRED},
    "Rice2020Overfitting": {10: _CIFAR10, 100: _CIFAR100},
    "Rony2019": {10: Preprocessing([0.491, 0.482, 0.447], [0.247, 0.243, 0.262])},
    "Wong2020Fast": {10: _CIFAR10},
    "Wu2020Adversarial": {100: _CIFAR100},
}
_ZOO_NAME = r"[A-Z][A-Za-z]+20\d\d[A-Z]|Standard$"
# Never used in a forward pass, or read apart.
_SPARE = r"sub_block1\.|model_preact_hl1\.|(mu|sigma|mean|std)$"


def from_zoo(path: Path, reference: str) -> Classifier:
    weights = read_weights(path, reference)
    arch, count = _architecture(weights, reference)
    preprocessing = _normalisation(path.stem, arch, count, weights)
    with torch.random.fork_rng([]):
        threat = _THREATS.get(path.absolute().parent.name)
        model = new_classifier(arch, SHAPE, Classes(count), threat, preprocessing)
    model.name = reference
    load_into(model, weights)

    scaled = f"mean {list(preprocessing.mean)} and spread {list(preprocessing.std)}"
    scaled = "each image standardised" if preprocessing.standardised else scaled
    if re.match(_ZOO_NAME, path.stem) or "mu" in weights:
        log.info(f"{reference} is read as {arch}, with {scaled}.")
    else:
        log.warning(
            f"{reference} does not have a name from RobustBench's zoo, so it is read as their "
            f"plain {arch}, with {scaled}. If it was trained otherwise, give file.py:function."
        )
    return model


def load_into(model: Classifier, weights: dict[str, Tensor]) -> None:
    names = dict(_names(model))
    counters = {name for name in {*names, *weights} if name.endswith("num_batches_tracked")}
    spare = {name for name in weights if re.match(_SPARE, name)}
    if odd := sorted((names.keys() ^ weights.keys()) - counters - spare):
        raise _other_network(model.name, f"it {'has' if odd[0] in weights else 'lacks'} {odd[0]}")
    try:
        renamed = {names[name]: each for name, each in weights.items() if name in names}
        model.network.load_state_dict(model.network.state_dict() | renamed)
    except RuntimeError as error:
        raise _other_network(model.name, str(error).splitlines()[1].strip()) from None


def _other_network(reference: str, cause: str) -> Refused:
    return Refused(
        f"{reference} is none of RobustBench's WideResNets or ResNet-18s: {cause.rstrip('.')}. "
        "Give the model as file.py:function."
    )


def _architecture(weights: dict[str, Tensor], reference: str) -> tuple[str, int]:
    """Also gives the number of classes."""
    heads = [
        weights[key] for key in ("fc.weight", "logits.weight", "linear.weight") if key in weights
    ]
    if not heads or heads[0].ndim != 2:
        raise _other_network(reference, "it has none of their last layers")
    count, features = heads[0].shape
    wide = r"(block3\.layer|layer\.2\.block)\.\d+\.conv_?1\.weight"
    if blocks := sum(bool(re.fullmatch(wide, name)) for name in weights):
        arch = f"wrn-{6 * blocks + 4}-{max(1, features // 64)}"
    else:
        arch = "resnet18" if "bn1.weight" in weights else "preact-resnet18"
    if "logits.weight" in weights:
        return f"{arch}-deepmind-silu", count
    return arch + "-wong" * (arch == "preact-resnet18" and "bn.weight" not in weights), count


def _normalisation(name: str, arch: str, count: int, weights: dict[str, Tensor]) -> Preprocessing:
    for mean, std in [("mu", "sigma"), ("mean", "std")]:
        if mean in weights and std in weights:
            return Preprocessing(weights[mean].flatten().tolist(), weights[std].flatten().tolist())
    if "deepmind" in arch:
        return _DEEPMIND.get(count, _CIFAR10)
    known = (each.get(count) for start, each in _NORMALISED.items() if name.startswith(start))
    return next(known, None) or Preprocessing()


def _family(arch: str) -> str:
    return re.sub(r"^wrn-\d+-\d+", "wrn", arch).removesuffix("-silu")


def _names(model: Classifier) -> Iterator[tuple[str, str]]:
    """Their name for each tensor, and ours."""
    family, theirs = _FAMILIES[_family(model.arch or "")], list[str]()
    blocks = [each for each in model.network.children() if isinstance(each, Block | PreActBlock)]
    depth = len(blocks) // (3 if (model.arch or "").startswith("wrn") else 4)
    for place, block in enumerate(blocks):
        stage, number = divmod(place, depth)
        inner = family.inner.split()[: len(_layers(block))]
        theirs += [f"{family.block.format(stage, stage + 1, number)}.{each}" for each in inner]
    theirs = [*family.stem.split(), *theirs, *family.head.split()]
    for name, (own, layer) in zip(theirs, _layers(model.network), strict=True):
        yield from ((f"{name}.{key}", f"{own}.{key}") for key in layer.state_dict())


def _layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    kinds = nn.Conv2d | nn.BatchNorm2d | nn.Linear
    return [(name, each) for name, each in module.named_modules() if isinstance(each, kinds)]


def state_dict(model: Classifier) -> dict[str, Tensor]:
    """For the class in `definition`. The normalisation is `mu` and `sigma`, as in their own."""
    own, (mean, std) = model.network.state_dict(), _statistics(model)
    weights = {theirs: own[mine].contiguous() for theirs, mine in _names(model)}
    if "deepmind" in (model.arch or ""):
        return weights
    normalisation = {"mu": torch.tensor(mean), "sigma": torch.tensor(std)}
    return weights | {name: each.view(1, 3, 1, 1) for name, each in normalisation.items()}


def _statistics(model: Classifier) -> list[tuple[float, ...]]:
    return [
        (*each, *each, *each)[:3] for each in (model.preprocessing.mean, model.preprocessing.std)
    ]


def definition(model: Classifier) -> str:
    """The Python of a subclass of RobustBench's that loads the file, which a submission needs."""
    arch = model.arch or ""
    family, silu, preprocessing = _family(arch), arch.endswith("-silu"), model.preprocessing
    fixed_relu = family in ("resnet18", "preact-resnet18", "preact-resnet18-wong")
    if family not in _FAMILIES or (silu and fixed_relu) or preprocessing.standardised:
        raise Refused(
            f"RobustBench has no class for the network of {model.name}. Export it as .pt2, or "
            "train a wrn-D-K, resnet18 or preact-resnet18."
        )
    if model.shape != SHAPE:
        raise Refused(f"RobustBench's networks take {SHAPE}, not {model.shape}. Export as .pt2.")
    assert model.classes
    (mean, std), count = _statistics(model), model.classes.count
    depth, width = re.findall(r"\d+", arch) if arch.startswith("wrn") else (18, 0)
    activation = "torch.nn.SiLU" if silu else "torch.nn.ReLU"
    deepmind = f"{count}, {depth}, {width}, {activation}, mean={mean}, std={std}"
    preact = f"resnet.PreActBlock, [2, 2, 2, 2], {count}"
    base, arguments = {
        "wrn": ("wide_resnet.WideResNet", f"{depth}, {count}, {width}"),
        "wrn-deepmind": ("dm_wide_resnet.DMWideResNet", deepmind),
        "preact-resnet18-deepmind": ("dm_wide_resnet.DMPreActResNet", deepmind),
        "preact-resnet18": (
            "resnet.PreActResNet",
            f"{preact}, bn_before_fc=True, out_shortcut=True",
        ),
        "preact-resnet18-wong": ("resnet.PreActResNet", preact),
        "resnet18": ("resnet.ResNet", f"resnet.BasicBlock, [2, 2, 2, 2], {count}"),
    }[family]
    text = _CLASS.format(module=base.partition(".")[0], base=base, arguments=arguments)
    if "deepmind" in family:
        return text
    return text + _WITH_SILU * silu + _NORMALISING.format(mean=mean, std=std)


_CLASS = """\
import torch
from robustbench.model_zoo.architectures import {module}


class Net({base}):
    def __init__(self):
        super().__init__({arguments})
"""
_WITH_SILU = """\
        for name, layer in list(self.named_modules()):
            if isinstance(layer, torch.nn.ReLU):
                parent, _, child = name.rpartition(".")
                setattr(self.get_submodule(parent), child, torch.nn.SiLU())
"""
_NORMALISING = """\
        self.register_buffer("mu", torch.tensor({mean}).view(1, 3, 1, 1))
        self.register_buffer("sigma", torch.tensor({std}).view(1, 3, 1, 1))

    def forward(self, x):
        return super().forward((x - self.mu) / self.sigma)
"""
