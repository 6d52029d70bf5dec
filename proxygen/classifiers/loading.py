"""Classifiers by reference: a folder of proxygen's, a timm model, or a user's function."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from proxygen import hub
from proxygen.backend import weights_digest
from proxygen.classifiers.classifier import Classifier, Preprocessing
from proxygen.classifiers.trained import load_own
from proxygen.errors import Refused
from proxygen.plugins import users_code
from proxygen.store import files
from proxygen.store.classes import Classes
from proxygen.store.dataset import Dataset


def load_classifier(path: str | os.PathLike[str]) -> Classifier:
    """A module from N×C×H×W images in [0, 1] to logits, in eval mode, on the CPU.

    `path` is a folder that proxygen wrote, `hf-hub:ID`, `local-dir:PATH` or `file.py:function`.
    """
    reference = os.fspath(path)
    scheme, _, rest = reference.partition(":")
    file, _, function = reference.rpartition(":")
    if scheme in ("hf-hub", "hf_hub"):
        model = _from_timm(hub.fetch(rest), reference)
    elif scheme == "local-dir":
        model = _from_timm(Path(rest).expanduser(), reference)
    elif file.endswith(".py"):
        model = _from_function(Path(file), function)
    elif reference.endswith(".py"):
        raise Refused(f"Name the function that builds the model, as in {reference}:load.")
    else:
        model = load_own(Path(reference))
    return model.float().cpu().eval()


def classifier_digest(model: Classifier) -> str:
    return files.digest([weights_digest(model), model.definition])


def _from_timm(folder: Path, reference: str) -> Classifier:
    import timm  # slow to import, and most runs do without it

    for name in ("config.json", "model.safetensors"):
        if not (folder / name).is_file():
            raise Refused(f"{reference} has no {name}. Save it with timm's save_for_hf.")
    try:
        # Without `pretrained`, timm would give random weights and no warning.
        network = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except Exception as error:  # timm and safetensors raise many kinds
        raise Refused(f"timm cannot load {reference}: {error!r}") from None
    config: Any = network.pretrained_cfg
    preprocessing = Preprocessing(
        config["mean"],
        config["std"],
        config["input_size"][1:],
        config.get("crop_pct") or 1.0,
        "bicubic" if config.get("interpolation") == "bicubic" else "bilinear",
    )
    names = config.get("label_names")
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    model = Classifier(network, preprocessing, name=reference, classes=Classes.from_json(names))
    model.definition = [config["architecture"], asdict(preprocessing), names]
    return model


def _from_function(path: Path, function: str) -> Classifier:
    with users_code(path, function) as build:
        network = build()
    if not isinstance(network, nn.Module):
        raise Refused(
            f"{path}:{function} must return a torch module, not {type(network).__name__}."
        )

    names = getattr(network, "class_names", None)
    classes = Classes.named(map(str, names)) if names else None
    model = Classifier(network, Preprocessing(), name=f"{path}:{function}", classes=classes)
    model.accepts_channels_last = False
    model.definition = [files.file_sha256(path), function]
    return model


def align_classes(models: Sequence[Classifier], datasets: Sequence[Dataset]) -> Classes:
    """Check that classifiers and datasets suit each other, and put all logits in one order.

    That order is the one of the first dataset with named classes, or else of the first classifier.
    """
    for dataset in datasets:
        for model in models:
            model.inspect(dataset.shape, dataset.name)
    everyone: list[Dataset | Classifier] = [*datasets, *models]
    owners = [(each.name, each.classes) for each in everyone if each.classes]
    owner, classes = next((pair for pair in owners if pair[1].names), owners[0])
    for name, others in owners:
        others.positions_in(classes, mine=name, theirs=owner)
    for model in models:
        model.reorder(classes, owner)
    return classes
