"""Settings of the commands that train. Those left at None are chosen from the data."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from proxygen.errors import Refused
from proxygen.settings.base import setting
from proxygen.settings.common import DATA_HELP, Accelerated, Norm, Seeded, WritesFolder, check_eps

METHODS = (
    *("pgd", "trades", "mart", "hardest", "natural", "fgsm", "fast", "nfgsm", "liet", "free"),
    *("yopo", "gradalign", "curriculum", "adaptive-eps", "ensemble", "dropout-schedule"),
    *("inner-interval", "atda", "sat", "curvature", "smoothing"),
)
ARCHITECTURES = (
    "tiny, small, patches, strokes, resnet9, resnet18, preact-resnet18 or wrn-D-K "
    "(D = 10, 16, 22, 28…)"
)

OPTION = "option."  # before the name of each of a method's own settings in a fingerprint


class Training(Accelerated, Seeded, WritesFolder):
    steps: int | None = setting("Optimiser steps.", default=None, at_least=0, group="Optimisation")
    batch_size: int | None = setting(
        "Images a step, over all GPUs.", default=None, at_least=2, group="Optimisation"
    )
    optimizer: Literal["sgd", "nesterov", "adamw", "muon"] | None = setting(
        "The optimiser.", default=None, group="Optimisation"
    )
    lr: float | None = setting(
        "The peak learning rate.", default=None, above=0, group="Optimisation"
    )
    weight_decay: float | None = setting(
        "Weight decay.", default=None, at_least=0, group="Optimisation"
    )
    decay_norms: bool = setting(
        "Decay biases and normalisation weights too.", default=True, group="Optimisation"
    )
    schedule: Literal["cosine", "linear", "constant"] | None = setting(
        "How the learning rate falls after the warm-up.", default=None, group="Optimisation"
    )
    warmup: float | None = setting(
        "The share of steps in which the learning rate rises.",
        default=None,
        at_least=0,
        below=1,
        group="Optimisation",
    )
    average: float = setting(
        "Decay of the weights' moving average; 0 for none.",
        default=0.995,
        at_least=0,
        below=1,
        group="Optimisation",
    )
    flip: bool | None = setting(
        "Mirror images at random. Default: if over 16 pixels a side, and no class depends on it.",
        default=None,
        group="Images",
    )
    checkpoint_every: int | None = setting(
        "Steps between checkpoints, of which there is also one every five minutes.",
        default=None,
        at_least=1,
        recorded=False,
        group="Checkpoints",
    )
    cuda_graphs: bool = setting(
        "On one GPU, replay steps as CUDA graphs. This has not run on a GPU yet.",
        default=False,
        recorded=False,
        group="Machine",
    )

    def check(self) -> None:
        super().check()
        if self.precision == "float16":
            raise Refused("Gradients underflow in float16. Train with --precision bfloat16.")


class FitGenerator(Training):
    """Train a diffusion model on real images."""

    data: str = setting(DATA_HELP, recorded=False, takes="data")
    init: str | None = setting(
        "Start from this Hub id, generator folder or EDM snapshot.",
        default=None,
        recorded=False,
        group="Network",
    )
    conditional: bool = setting("Condition on the class.", default=False, group="Network")
    arch: Literal["unet", "patch"] | None = setting(
        "A new network: a UNet that diffusers loads, or one that learns small sets far sooner. "
        "Default: unet.",
        default=None,
        group="Network",
    )
    width: int | None = setting(
        "Channels of a new network's first level, a multiple of 8.",
        default=None,
        at_least=8,
        group="Network",
    )
    dropout: float | None = setting(
        "Dropout in its blocks. Default: 0.1, or none in a new patch network.",
        default=None,
        at_least=0,
        below=1,
        group="Network",
    )

    def check(self) -> None:
        super().check()
        if self.width and (self.init or self.width % 8):
            raise Refused("--width must be a multiple of 8, and cannot be combined with --init.")
        if self.arch and self.init:
            raise Refused(f"{self.init} has a network of its own. Leave out --arch.")


class ClassifierTraining(Training):
    arch: str | None = setting(
        f"{ARCHITECTURES}, each also with -silu; timm:NAME, which is pretrained if it has a tag; "
        "or file.py:function.",
        default=None,
        takes="model",
        group="Network",
    )
    init: str | None = setting(
        "Start from the weights of any classifier, such as a finished run.",
        default=None,
        recorded=False,
        takes="model",
        group="Network",
    )
    crop: int | None = setting(
        "Shift images by up to this many pixels. "
        "Default: 1/8 of a side over 16 pixels, or less if a class depends on place.",
        default=None,
        at_least=0,
        group="Images",
    )
    centre: bool | None = setting(
        "Have a new built-in network subtract the images' own mean, and not 0.5.",
        default=None,
        group="Network",
    )
    batchnorm_momentum: float | None = setting(
        "The share of BatchNorm's statistics that each batch gives. Default: 0.1.",
        default=None,
        above=0,
        at_most=1,
        group="Network",
    )
    label_smoothing: float = setting(
        "Label smoothing.", default=0.0, at_least=0, below=1, group="Optimisation"
    )
    validate_every: int | None = setting(
        "Steps between validations.", default=None, at_least=1, group="Checkpoints"
    )
    best_margin: float | None = setting(
        "Keep later weights that are within this many standard errors of the best. Default: 0.",
        default=None,
        at_least=0,
        group="Checkpoints",
    )
    validation_count: int = setting(
        "The most held-out images that a validation uses.",
        default=1000,
        at_least=1,
        group="Checkpoints",
    )

    def check(self) -> None:
        super().check()
        if self.steps == 0:
            raise Refused("--steps must be at least 1, not 0.")

    @classmethod
    def from_fingerprint(cls, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
        values = super().from_fingerprint(fingerprint)
        if " in " in values["arch"] or fingerprint.get("init"):
            del values["arch"]  # it follows from the user's code, or from --init
        return values


class FitClassifier(ClassifierTraining):
    """Train a labeller on real images."""

    data: str = setting(DATA_HELP, recorded=False, takes="data")


class Train(ClassifierTraining):
    """Train a robust classifier on real and synthetic images."""

    real: str = setting(DATA_HELP, recorded=False, takes="data")
    synthetic: Sequence[str] = setting(
        "Labelled synthetic images. May be repeated.",
        default=(),
        recorded=False,
        takes="data",
        group="Images",
    )
    synthetic_fraction: float = setting(
        "Their share of each batch.", default=0.5, at_least=0, at_most=1, group="Images"
    )
    gamma: float | None = setting(
        "The weight of the loss on real images. Default: their share of the batch.",
        default=None,
        at_least=0,
        at_most=1,
        group="Images",
    )
    synthetic_shares: Literal["real", "pool"] = setting(
        "Whose class shares the synthetic images in training have.", default="real", group="Images"
    )
    augment_synthetic: bool = setting(
        "Crop and flip synthetic images too.", default=True, group="Images"
    )
    method: str = setting(
        f"{', '.join(METHODS)}, or file.py:Class.", default="pgd", group="Method and attack"
    )
    option: Mapping[str, object] | None = setting(
        "KEY=VALUE: one of the method's own settings. May be repeated.",
        default=None,
        recorded=False,
        group="Method and attack",
    )
    frozen: Sequence[str] = setting(
        "A source model for `ensemble`. May be repeated.",
        default=(),
        recorded=False,
        takes="model",
        group="Method and attack",
    )
    norm: Norm | None = setting(
        "The threat model's norm. Default: that of --init, or linf.",
        default=None,
        group="Method and attack",
    )
    eps: float | None = setting(
        "Its radius, in pixels scaled to [0, 1]. "
        "Default: that of --init, or 8/255 for linf and 0.5 for l2.",
        default=None,
        above=0,
        group="Method and attack",
    )
    eps_warmup: float | None = setting(
        "The share of steps in which ε rises from zero. Default: 0.3 if ε is large, or else 0.",
        default=None,
        at_least=0,
        at_most=1,
        group="Method and attack",
    )
    attack_steps: int | None = setting(
        "Steps of a multi-step training attack. Default: 10.",
        default=None,
        at_least=1,
        group="Method and attack",
    )
    cheap_attack: bool = setting(
        "Lower that default as far as ε allows, to 4 steps up to 0.1.",
        default=False,
        recorded=False,
        group="Method and attack",
    )
    attack_warmup: float | None = setting(
        "The share of the run in which those steps rise from one. Default: none.",
        default=None,
        at_least=0,
        at_most=1,
        group="Method and attack",
    )
    awp: float | None = setting(
        "Adversarial weight perturbation, as a share of each weight's norm, such as 0.005.",
        default=None,
        at_least=0,
        below=1,
        group="Method and attack",
    )
    attack_mode: Literal["eval", "train"] = setting(
        "The mode of BatchNorm and dropout during that attack.",
        default="eval",
        group="Method and attack",
    )

    def check(self) -> None:
        super().check()
        if self.eps and (self.norm or not self.init):
            check_eps(self.norm or "linf", self.eps)

    @classmethod
    def from_fingerprint(cls, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
        values = super().from_fingerprint(fingerprint)
        if " in " in values["method"]:
            del values["method"]  # a digest of a user's file, from which no path follows
        values["synthetic_shares"] = fingerprint.get("synthetic_shares") or "pool"
        if not fingerprint["synthetic"]:
            # They had no effect.
            del values["synthetic_fraction"], values["gamma"], values["synthetic_shares"]
        options = {key: value for key, value in fingerprint.items() if key.startswith(OPTION)}
        return values | {"option": {key.removeprefix(OPTION): options[key] for key in options}}
