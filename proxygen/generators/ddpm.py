"""Pixel-space DDPMs (Ho et al. 2020): a diffusers UNet with a schedule of betas."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from diffusers import DDPMScheduler, UNet2DModel
from numpy.typing import NDArray
from torch import Tensor, nn

from proxygen.backend import Network, weights_digest
from proxygen.generators.generator import Denoiser, Diffusion, Level
from proxygen.generators.unet import FastUNet
from proxygen.store import files
from proxygen.store.classes import Classes
from proxygen.store.records import Shape

_WEIGHTS = "diffusion_pytorch_model.safetensors"
CLASS_NAMES = "classes.json"
# What a scheduler says about the model, as opposed to a way of sampling it.
PROCESS_KEYS = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    *("prediction_type", "variance_type", "clip_sample", "clip_sample_range"),
    "rescale_betas_zero_snr",
)
THRESHOLDING_KEYS = ("thresholding", "dynamic_thresholding_ratio", "sample_max_value")
_WIDTH_MULTIPLES = (1, 2, 2, 2, 4, 4)
_SMALLEST_SIDE = 4


def scalings[Sigma: (float, Tensor)](prediction: str, sigma: Sigma) -> tuple[Sigma, Sigma, Sigma]:
    """c_in, c_skip and c_out, such that the clean image is c_skip·x + c_out·network(c_in·x)."""
    c_in, one = (1 + sigma**2) ** -0.5, sigma**0
    if prediction == "epsilon":
        return c_in, one, -sigma
    if prediction == "v_prediction":
        return c_in, c_in**2, -sigma * c_in
    return c_in, 0 * one, one


@dataclass(frozen=True)
class NetworkDenoiser:
    network: Network
    prediction: str
    clip: float | None
    variance_share: float  # unless the network gives its own
    labels: Tensor | None = None
    # The quantile of an image's values that is scaled to 1 (Saharia et al. 2022), and its limit.
    thresholding: tuple[float, float] | None = None

    def __call__(self, x: Tensor, level: Level) -> Tensor:
        return self.with_variance(x, level)[0]

    def with_variance(self, x: Tensor, level: Level) -> tuple[Tensor, Tensor | float]:
        c_in, c_skip, c_out = scalings(self.prediction, level.sigma)
        timesteps = torch.full((len(x),), level.timestep, device=x.device)
        output = self.network(c_in * x, timesteps, self.labels)
        clean, variance = c_skip * x + c_out * output[:, : x.shape[1]], output[:, x.shape[1] :]
        # Clipping would turn an overflow into a plausible pixel.
        if self.thresholding:
            share, limit = self.thresholding
            top = clean.flatten(1).abs().quantile(share, dim=1).clamp(1, limit).view(-1, 1, 1, 1)
            clean = (clean.clamp(-top, top) / top).where(clean.isfinite(), torch.nan)
        elif self.clip:
            clean = clean.clamp(-self.clip, self.clip).where(clean.isfinite(), torch.nan)
        return clean, (variance + 1) / 2 if variance.shape[1] else self.variance_share


class DDPM(Diffusion):
    def __init__(
        self, unet: UNet2DModel, scheduler: DDPMScheduler, class_names: list[str] | None = None
    ) -> None:
        self.module = self.unet = unet
        self.scheduler, self.class_names = scheduler, class_names
        self._prediction = scheduler.config.prediction_type
        # As a buffer it moves to the device with the network.
        unet.register_buffer("training_sigmas", torch.tensor(self.sigmas).float(), persistent=False)

    @property
    def shape(self) -> Shape:
        size = self.unet.config.sample_size
        return Shape(
            self.unet.config.in_channels, *([size, size] if isinstance(size, int) else size)
        )

    @property
    def classes(self) -> Classes | None:
        count = self.unet.config.num_class_embeds
        return Classes.from_json(count and (self.class_names or count))

    @property
    def sigmas(self) -> NDArray[np.float64]:
        # A schedule that ends with no signal at all would have an infinite last level.
        signal = np.cumprod(1 - self.scheduler.betas.double().numpy()).clip(min=2**-32)
        return np.sqrt((1 - signal) / signal)

    def digest(self) -> str:
        return files.digest([weights_digest(self.unet), self._process(), self.class_names])

    def config_digest(self) -> str:
        # Without what is at its default, so that a diffusers with more options gives the same.
        options = inspect.signature(UNet2DModel.__init__).parameters
        chosen = {
            name: value
            for name, value in self.unet.config.items()
            if name in options and files.digest(value) != files.digest(options[name].default)
        }
        return files.digest(chosen)

    def _process(self) -> dict[str, Any]:
        config = self.scheduler.config
        return {key: config[key] for key in PROCESS_KEYS + THRESHOLDING_KEYS * config.thresholding}

    def network(self) -> nn.Module:
        return FastUNet(self.unet)

    def denoiser(self, network: Network, labels: Tensor | None, steps: int) -> Denoiser:
        process = self.scheduler.config
        # The upper bound is right only for single steps. Over longer ones it leaves static.
        large = "large" in process.variance_type and steps == process.num_train_timesteps
        clip = process.clip_sample_range if process.clip_sample else None
        dynamic = (process.dynamic_thresholding_ratio, process.sample_max_value)
        thresholding = dynamic if process.thresholding else None
        return NetworkDenoiser(network, self._prediction, clip, float(large), labels, thresholding)

    def loss(
        self, network: Network, clean: Tensor, noise: Tensor, times: Tensor, labels: Tensor | None
    ) -> Tensor:
        sigmas: Tensor = self.unet.training_sigmas
        timesteps = (times * len(sigmas)).long().clamp_max(len(sigmas) - 1)
        sigma = sigmas[timesteps].view(-1, 1, 1, 1)
        c_in, c_skip, c_out = scalings(self._prediction, sigma)
        x = clean + sigma * noise
        # A learned variance, in the further channels, is left as it is.
        output = network(c_in * x, timesteps, labels)[:, : clean.shape[1]]
        return (output - (clean - c_skip * x) / c_out).square().mean(dim=(1, 2, 3))

    def conditioned(self, classes: Classes) -> "DDPM":
        unet, width = self.unet, self.unet.time_embedding.linear_2.out_features
        unet.class_embedding = nn.Embedding(classes.count, width)
        nn.init.zeros_(unet.class_embedding.weight)
        count_classes(unet, classes.count)
        return DDPM(unet, self.scheduler, list(classes.names) if classes.names else None)

    def to_files(self, weights: dict[str, torch.Tensor]) -> dict[str, bytes]:
        """The folder that `DDPMPipeline.save_pretrained` would write, with these weights."""
        index = {
            "_class_name": "DDPMPipeline",
            "scheduler": ["diffusers", "DDPMScheduler"],
            "unet": ["diffusers", "UNet2DModel"],
        }
        unet = json.loads(self.unet.to_json_string())
        unet.pop("_name_or_path", None)
        names = {CLASS_NAMES: files.to_json(self.class_names)} if self.class_names else {}
        return names | {
            "model_index.json": files.to_json(index),
            "scheduler/scheduler_config.json": self.scheduler.to_json_string().encode(),
            "unet/config.json": files.to_json(unet),
            f"unet/{_WEIGHTS}": safetensors.torch.save(weights, {"format": "pt"}),
        }


def count_classes(unet: UNet2DModel, count: int) -> None:
    unet.register_to_config(num_class_embeds=count)
    # diffusers leaves out of a saved config's meaning whatever it believes to be a default.
    defaults = set(unet.config.get("_use_default_values", ())) - {"num_class_embeds"}
    unet.register_to_config(_use_default_values=sorted(defaults))


def new_generator(shape: Shape, width: int, dropout: float) -> DDPM:
    """A UNet with a level for each halving of the image, for v-prediction on cosine noise."""
    levels = 1
    while levels < len(_WIDTH_MULTIPLES) and all(
        side % 2**levels == 0 and side // 2**levels >= _SMALLEST_SIDE for side in shape[1:]
    ):
        levels += 1
    # As in Ho et al. 2020, a full-width network attends at 16 pixels a side.
    attends = [width >= 128 and min(shape[1:]) >> level == 16 for level in range(levels)]
    unet = UNet2DModel(
        sample_size=shape.height if shape.height == shape.width else shape[1:],
        in_channels=shape.channels,
        out_channels=shape.channels,
        block_out_channels=[width * multiple for multiple in _WIDTH_MULTIPLES[:levels]],
        down_block_types=["AttnDownBlock2D" if each else "DownBlock2D" for each in attends],
        up_block_types=["AttnUpBlock2D" if each else "UpBlock2D" for each in attends[::-1]],
        layers_per_block=1 if width < 64 else 2,
        norm_num_groups=32 if width % 128 == 0 else 8,
        attention_head_dim=None,
        add_attention=width >= 64,
        dropout=dropout,
    )
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    return DDPM(unet, scheduler)
