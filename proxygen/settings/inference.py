"""Settings of the commands that run a finished network."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from proxygen.errors import Refused
from proxygen.settings.base import Settings, setting
from proxygen.settings.common import (
    CLASSIFIER_HELP,
    DATA_HELP,
    Accelerated,
    Batched,
    Norm,
    OnDevice,
    Seeded,
    Sharded,
    WritesFolder,
)

# A fit costs about 4,900 evaluations, and saves eight on each image.
_IMAGES_WORTH_FITTING = 1_000
# It follows a solution of 64 steps.
_MAX_FITTED_STEPS = 24


class Sample(Sharded, Accelerated, Batched, Seeded, WritesFolder):
    """Draw images from a generator into WebDataset shards."""

    model: str = setting(
        "A Hub id, a generator's folder, an EDM or SiD snapshot, or file.py:function.",
        recorded=False,
    )
    count: int = setting(
        "Images in all. Raise it to extend a pool.", at_least=1, at_most=10**9, recorded=False
    )
    sampler: Literal["fitted", "unipc", "dpm++", "ddim", "ddpm"] | None = setting(
        "The sampler. Default: fitted for 1,000 images or more, and otherwise unipc.",
        default=None,
        group="Sampler",
    )
    steps: int | None = setting(
        "Evaluations an image. Default: 12 for fitted, 20 for unipc and dpm++, 50 for ddim, "
        "and all of the model's for ddpm. On an EDM network, 1 is SiD's step.",
        group="Sampler",
        default=None,
        at_least=1,
    )
    spacing: Literal["quadratic", "karras", "linear"] | None = setting(
        "How the steps are spread over the noise levels, unless fitted. "
        "Default: quadratic, or karras for EDM.",
        default=None,
        group="Sampler",
    )
    classes: int | None = setting(
        "How many classes to draw, for a model that does not say.", default=None, at_least=1
    )
    shard_size: int | None = setting(
        "Images a shard. Default: 10,000, or fewer if they are large.",
        default=None,
        at_least=1,
        recorded=False,
    )

    def check(self) -> None:
        super().check()
        if self.sampler == "fitted" and self.spacing:
            raise Refused("--sampler fitted chooses its own levels. Leave out --spacing.")
        if self.sampler == "fitted" and (self.steps or 0) > _MAX_FITTED_STEPS:
            raise Refused(
                f"--sampler fitted gains nothing past {_MAX_FITTED_STEPS} steps. Use unipc."
            )

    def with_sampler(self) -> Self:
        """The default depends on the whole pool's size, and so is the same for every worker."""
        fits = not self.spacing and (self.steps or 0) <= _MAX_FITTED_STEPS
        repaid = self.count >= _IMAGES_WORTH_FITTING
        return self.with_defaults(sampler="fitted" if fits and repaid else "unipc")


class Label(Sharded, Accelerated, Batched, WritesFolder):
    """Score images with one or more classifiers."""

    images: str = setting(
        "Samples, or any form that `import` reads.", positional=True, recorded=False, takes="data"
    )
    classifier: Sequence[str] = setting(
        f"{CLASSIFIER_HELP} Give it once for each.", recorded=False, takes="model"
    )
    data: str | None = setting(
        "Real images on which to check each classifier first.",
        default=None,
        recorded=False,
        takes="data",
    )

    copies: bool = setting("Also measure how near each image is to one in --data.", default=False)
    discriminator: str | None = setting(
        "Also score realism, with a discriminator that `assess` trained.",
        default=None,
        recorded=False,
        takes="model",
    )

    def check(self) -> None:
        super().check()
        if not self.classifier:
            raise Refused("Give at least one --classifier.")
        if self.copies and not self.data:
            raise Refused("--copies needs the real images. Give --data.")

    @classmethod
    def from_fingerprint(cls, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
        # The real images' digest stands for it.
        return super().from_fingerprint(fingerprint) | {"copies": bool(fingerprint["copies"])}


class Scoring(Settings):
    trained_on: Sequence[str] = setting(
        "Data that proxygen trained the model on, if the model does not say. May be repeated.",
        default=(),
        recorded=False,
        takes="data",
    )


class Assess(Scoring, OnDevice, Seeded, WritesFolder):
    """Measure how close synthetic images are to real ones, and whether they copy them."""

    proxy: str = setting(
        "Synthetic images, in any form that `import` reads.",
        positional=True,
        recorded=False,
        takes="data",
    )
    real: str = setting(DATA_HELP, recorded=False, takes="data")
    model: str | None = setting(
        "A classifier whose robustness to break down.", default=None, recorded=False, takes="model"
    )
    norm: Norm | None = setting("Default: the model's, or linf.", default=None)
    features: str | None = setting(
        "The classifier whose features to compare. Default: a small one, trained here.",
        default=None,
        recorded=False,
        takes="model",
    )
    count: int = setting(
        "The most images of each kind to use.", default=2000, at_least=20, at_most=20_000
    )
    steps: int = setting("Training steps of each discriminator.", default=300, at_least=1)
    fid: bool = setting("Also measure standard FID, with torch-fidelity.", default=False)
    fid_weights: Path | None = setting(
        "Its Inception weights, if not downloaded.", default=None, recorded=False
    )


class Testing(Scoring, Sharded, OnDevice, Batched, Seeded):
    model: str = setting(CLASSIFIER_HELP, positional=True, recorded=False, takes="model")
    data: str = setting(DATA_HELP, recorded=False, takes="data")
    split: Literal["test", "validation", "train"] | None = setting(
        "The split to score, less any images that the model learnt from. Default: the test split; "
        "or else the images that the model held out, the validation split, or all.",
        default=None,
    )
    count: int | None = setting(
        "Test images. Default: all.", default=None, at_least=1, recorded=False
    )
    out: Path | None = setting(
        "A folder for per-image results, and for resuming.", default=None, recorded=False
    )
    shard_size: int = setting(
        "Images whose results are saved together.", default=500, at_least=1, recorded=False
    )


class Evaluate(Testing):
    """Measure clean and robust accuracy on held-out images, in float32."""

    attack: Literal["autoattack", "quick", "pgd", "ifgsm", "fgsm"] = setting(
        "The attack. quick is APGD on every image, and FAB and Square on a sample.",
        default="autoattack",
        group="Attack",
    )
    norm: Norm | None = setting(
        "Default: the one the model was trained for.", default=None, group="Attack"
    )
    eps: float | None = setting(
        "The radius, such as 8/255. Default: the one the model was trained for.",
        default=None,
        at_least=0,
        group="Attack",
    )
    attack_steps: int = setting(
        "Steps of pgd and ifgsm.", default=50, at_least=1, recorded=False, group="Attack"
    )
    restarts: int = setting(
        "Random starts of pgd.", default=1, at_least=1, recorded=False, group="Attack"
    )
    sample_count: int | None = setting(
        "Images on which quick tries FAB and Square. Default: a tenth, from 100 to 500.",
        default=None,
        at_least=1,
        group="Attack",
    )
    fallback_count: int | None = setting(
        "The most test images for quick, if its sample shows that all need FAB and Square.",
        default=None,
        at_least=1,
        recorded=False,
        group="Attack",
    )
    curve: Sequence[float] = setting(
        "Another radius to measure. May be repeated.", default=(), group="Attack"
    )

    def sample_among(self, count: int) -> int:
        return self.sample_count or min(max(count // 10, 100), 500)

    @classmethod
    def from_fingerprint(cls, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
        """The suite's name, such as "pgd-50 × 3", holds the settings that matter to it."""
        name = re.match(
            r"(?P<attack>\w+)(-(?P<attack_steps>\d+))?( × (?P<restarts>\d+))?",
            fingerprint["attack"],
        )
        assert name
        return super().from_fingerprint(fingerprint) | {
            key: value if key == "attack" else int(value)
            for key, value in name.groupdict().items()
            if value
        }


class Certify(Testing):
    """Certify L2 accuracy on held-out images by randomised smoothing."""

    sigma: float | None = setting(
        "The noise's spread. Default: the one the model was trained with.", default=None, above=0
    )
    draws: int = setting("Noisy copies of each image.", default=100_000, at_least=1)
    alpha: float = setting("The chance of a wrong certificate.", default=0.001, above=0, below=1)

    def noise_for(self, trained: float | None) -> float:
        if not (sigma := self.sigma or trained):
            raise Refused(f"{self.model} was not trained with --method smoothing. Give --sigma.")
        return sigma
