"""Training settings that suit the data. Only the backend depends on the machine."""

import math
import re

import numpy as np
import torch
from torch import nn

from proxygen.attacks.threat import Threat
from proxygen.backend import Backend
from proxygen.errors import Refused
from proxygen.methods.method import Method
from proxygen.progress import log
from proxygen.settings.training import ClassifierTraining, FitGenerator, Train, Training
from proxygen.store.records import Shape
from proxygen.store.splits import RealData, Subset
from proxygen.training.symmetry import Probe

NETWORKS, WIDTHS = ("tiny", "small", "resnet9", "resnet18"), (32, 64, 128)
_SHADES = (0, 8, 64, 192, 256)  # where black, dark, grey and light begin and end
_MIN_STEPS = 300
_RATE_AND_DECAY = {"adamw": (0.003, 0.01), "muon": (0.012, 0.1)}
_MUON_COLOUR_RATE = 0.005
_SHIFTS = (8, 14)  # the parts of a side to try, from the largest
_DEFAULT_EPS = {"linf": 8 / 255, "l2": 0.5}
_LARGE_EPS, _EPS_WARMUP = {"linf": 1 / 20, "l2": 1 / 40}, 0.3
# A network can learn to mislead an attack whose steps are long, so a larger ε needs more of them.
_EPS_A_STEP, _FEWEST_ATTACK_STEPS, _ATTACK_STEPS = {"linf": 1 / 40, "l2": 1 / 80}, 4, 10
_PATCHES_ATTACK_STEPS = 2  # at a small ε, more steps of training are worth more
_STROKES_ATTACK_STEPS = 3  # its ramp leaves an attack few pixels to decide on
# The default length of a run, in passes over as many images as the real data has.
LABELLER_EPOCHS, ROBUST_EPOCHS = 50, 200


def is_tiny(shape: Shape) -> bool:
    """Such images are usually symbols, which a shift or a mirror would change."""
    return max(shape[1:]) <= 16


def networks_for(shape: Shape, count: int) -> list[str]:
    """The default for so many images, after the cheaper ones that a budget may choose."""
    rungs = 2 if is_tiny(shape) or count < 1_000 else 3 if count < 10_000 else 4
    return list(NETWORKS[:rungs])


def widths_for(shape: Shape, count: int) -> list[int]:
    """The same for a generator."""
    return list(WIDTHS[: 1 if is_tiny(shape) or count < 5_000 else 2 if count < 20_000 else 3])


def networks_against(threat: Threat, images: Subset) -> list[str]:
    """Those that a budget may choose for a robust model, the cheapest first."""
    usual = networks_for(shape := images.reader.shape, len(images))
    if _suits_ramp(threat) and _are_strokes(images):
        return ["strokes", *usual[3:]]
    # A large ε calls for a threshold, which ReLUs at full size learn sooner.
    if shape.channels > 1 and not is_tiny(shape) and not _is_large(threat, shape):
        return ["patches-silu", *usual[2:]]
    return usual


def _for_each_pixel(threat: Threat, shape: Shape) -> float:
    return float(threat.eps / (math.prod(shape) ** 0.5 if threat.norm == "l2" else 1))


def _is_large(threat: Threat, shape: Shape) -> bool:
    return _for_each_pixel(threat, shape) > _LARGE_EPS[threat.norm]


def _suits_ramp(threat: Threat) -> bool:
    """Large enough to drown the greys that `strokes` discards, and too small to lift black."""
    return threat.norm == "linf" and 0.2 < threat.eps <= 0.33


def _are_strokes(images: Subset) -> bool:
    """Grey images that are mostly black, and otherwise more often light than mid-grey."""
    if images.reader.shape.channels > 1 or is_tiny(images.reader.shape):
        return False
    (black, _, grey, light), _ = np.histogram(images.drawn(256, key=0).pixels, _SHADES)
    return bool(black > 1.5 * (grey + light) and light > grey)


def with_classifier_defaults[Declared: ClassifierTraining](
    settings: Declared,
    data: RealData,
    method: Method,
    *,
    epochs: int,
    init: nn.Module | None = None,
) -> Declared:
    if data.dataset.require_classes().count < 2:
        raise Refused(
            f"{data.dataset.name} has one class only. Give a folder with one for each class."
        )
    shape, count = data.dataset.shape, len(data.train)
    if init is not None:
        settings = _with_fine_tuning_defaults(settings, count, method, epochs, init)
    settings = settings.with_defaults(**method.recipe).with_defaults(
        arch=networks_for(shape, count)[-1],
        batch_size=256 if count >= 10_000 else 64 if settings.optimizer == "muon" else 128,
    )
    probe = Probe(data.train)
    if settings.crop is None:
        settings = settings.with_defaults(crop=_harmless_shift(probe, shape))
    settings = _with_flip(settings, probe, shape)
    assert settings.arch and settings.batch_size
    settings = settings.with_defaults(
        steps=max(_MIN_STEPS, epochs * count // settings.batch_size),
        optimizer=_optimizer_for(settings.arch),
        schedule="cosine",
        warmup=0.025,
    )
    assert settings.steps and settings.batch_size and settings.optimizer
    lr, weight_decay = _RATE_AND_DECAY.get(settings.optimizer, (0.1, 5e-4))
    if settings.optimizer == "muon" and shape.channels > 1:
        lr = _MUON_COLOUR_RATE
    # About 20 validations, but never more than a tenth of the work.
    validation = min(settings.validation_count, len(data.validation))
    return settings.with_defaults(
        lr=lr,
        weight_decay=weight_decay,
        validate_every=max(1, settings.steps // 20, 10 * validation // settings.batch_size),
    )


def _optimizer_for(arch: str) -> str:
    """SGD's large steps are safe only with BatchNorm and many of them."""
    deep = re.fullmatch(r"(resnet18|preact-|wrn-)[\w-]*", arch)
    return "sgd" if deep else "adamw"


def _with_fine_tuning_defaults[Declared: ClassifierTraining](
    settings: Declared, count: int, method: Method, epochs: int, init: nn.Module
) -> Declared:
    """Trained weights need smaller steps, a transformer's above all, and a fifth of the passes."""
    adam_rate = 1e-4 if any(isinstance(each, nn.LayerNorm) for each in init.modules()) else 1e-3
    settings = settings.with_defaults(
        optimizer=method.recipe.get("optimizer") or _optimizer_for(settings.arch or ""),
        batch_size=method.recipe.get("batch_size") or (128 if count >= 10_000 else 32),
    )
    assert settings.batch_size
    return settings.with_defaults(
        steps=max(_MIN_STEPS // 3, epochs // 5 * count // settings.batch_size),
        lr=adam_rate if settings.optimizer in _RATE_AND_DECAY else 0.01,
    )


def _harmless_shift(probe: Probe, shape: Shape) -> int:
    if is_tiny(shape):
        return 0
    for share in _SHIFTS:
        if probe.survives_shift(1 / share):
            return min(shape[1:]) // share
    log.info("These images show something else when shifted, so --crop is off.")
    return 0


def _with_flip[Trainer: Training](settings: Trainer, probe: Probe, shape: Shape) -> Trainer:
    if settings.flip is not None:
        return settings
    flip = not is_tiny(shape) and probe.survives_mirror()
    if not (flip or is_tiny(shape)):
        log.info("These images show something else when mirrored, so --flip is off.")
    return settings.with_defaults(flip=flip)


def with_threat_defaults(
    settings: Train, shape: Shape, method: Method, trained: Threat | None = None
) -> Train:
    """`trained` is the threat model of the weights that it starts from."""
    norm = settings.norm or (trained.norm if trained else "linf")
    if norm == "l2" and not method.supports_l2:
        raise Refused(
            f"--method {settings.method} is defined for L∞ only. Use pgd or trades for L2."
        )
    known_eps = trained.eps if trained and trained.norm == norm else 0
    settings = settings.with_defaults(norm=norm, eps=known_eps or _DEFAULT_EPS[norm])
    threat = settings.build(Threat)
    # Against a large ε from the first step, a network learns to give one answer to everything.
    large = method.adversarial and _is_large(threat, shape) and threat.eps > known_eps
    enough = max(_FEWEST_ATTACK_STEPS, round(_for_each_pixel(threat, shape) / _EPS_A_STEP[norm]))
    if settings.arch == "patches-silu" and not _is_large(threat, shape):
        enough = _PATCHES_ATTACK_STEPS
    if (settings.arch or "").startswith("strokes") and _suits_ramp(threat):
        enough = _STROKES_ATTACK_STEPS
    return settings.with_defaults(
        eps_warmup=_EPS_WARMUP if large else 0.0,
        attack_steps=min(enough, _ATTACK_STEPS) if settings.cheap_attack else _ATTACK_STEPS,
    )


def with_generator_defaults(settings: FitGenerator, data: RealData) -> FitGenerator:
    count, tiny = len(data.train), is_tiny(data.dataset.shape)
    if settings.arch == "patch":
        settings = settings.with_defaults(
            batch_size=32 if count < 20_000 else None,
            optimizer="muon",
            schedule="linear",
            dropout=0.0,
        )
    settings = settings.with_defaults(
        width=None if settings.init else widths_for(data.dataset.shape, count)[-1],
        batch_size=64 if count < 5_000 else 128,
        optimizer="adamw",
        weight_decay=0.0,
        schedule="cosine",
        warmup=0.05,
        dropout=0.1,
    )
    settings = _with_flip(settings, Probe(data.train), data.dataset.shape)
    assert settings.batch_size
    epochs = 20 if settings.init else 80 if tiny or settings.arch == "patch" else 300
    # Wider networks need smaller steps, and trained ones smaller still.
    scale = 0.32 if settings.optimizer == "muon" else 0.064
    return settings.with_defaults(
        steps=max(1_000, epochs * count // settings.batch_size),
        lr=scale / settings.width if settings.width else 1e-4,
    )


def training_backend(settings: Training, activations: int) -> Backend:
    """`activations` are those that one image causes in a step, backward passes included."""
    assert settings.steps is not None and settings.batch_size
    total = settings.steps * settings.batch_size * activations
    return Backend.choose(settings, half=torch.bfloat16, activations=total)
