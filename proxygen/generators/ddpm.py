"""A diffusion model in diffusers layout: reading one, and writing one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from diffusers import DDPMScheduler, UNet2DModel
from numpy.typing import NDArray
from safetensors import SafetensorError

from proxygen import hub
from proxygen.backend import weights_digest
from proxygen.errors import Refused
from proxygen.store import files
from proxygen.store.classes import Classes
from proxygen.store.folder import Folder
from proxygen.store.records import Shape

_WEIGHTS = "diffusion_pytorch_model.safetensors"
_PREDICTIONS = ("epsilon", "v_prediction", "sample")
_CLASS_NAMES = "classes.json"
# What a scheduler says about the model, as opposed to a way of sampling it.
_PROCESS_KEYS = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    *("prediction_type", "variance_type", "clip_sample", "clip_sample_range"),
    "rescale_betas_zero_snr",
)


@dataclass(frozen=True)
class Generator:
    unet: UNet2DModel
    scheduler: DDPMScheduler
    class_names: list[str] | None = None

    @classmethod
    def load(cls, reference: str, **overrides: Any) -> Self:
        """Load a Hub id or a folder. `overrides` replace entries of the UNet's configuration."""
        root = locate(reference)
        unet_folder, unet_config = _config(root, "unet", "config.json")
        _, scheduler_config = _config(root, "scheduler", "scheduler_config.json")
        _require_pixel_ddpm(reference, root, unet_config, scheduler_config)
        if not any(unet_folder.glob("*.safetensors")):
            raise Refused(
                f"{reference} has no safetensors weights, and proxygen loads no pickle. "
                "Load it with diffusers and call save_pretrained."
            )
        try:
            unet, report = UNet2DModel.from_pretrained(
                unet_folder,
                use_safetensors=True,
                low_cpu_mem_usage=False,
                output_loading_info=True,
                **overrides,
            )
            process = {
                key: scheduler_config[key]
                for key in _PROCESS_KEYS
                if scheduler_config.get(key) is not None
            }
            scheduler = DDPMScheduler(**process)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise Refused(f"Cannot load {reference}: {error}") from None
        if report["missing_keys"]:
            raise Refused(
                f"{reference} lacks weights, such as {sorted(report['missing_keys'])[0]}."
            )
        names = root / _CLASS_NAMES
        return cls(
            unet.float(), scheduler, json.loads(names.read_bytes()) if names.exists() else None
        )

    @property
    def shape(self) -> Shape:
        size = self.unet.config.sample_size
        return Shape(
            self.unet.config.in_channels, *([size, size] if isinstance(size, int) else size)
        )

    @property
    def classes(self) -> Classes | None:
        """What the model is conditioned on, if anything."""
        count = self.unet.config.num_class_embeds
        return Classes.from_json(count and (self.class_names or count))

    @property
    def learns_variance(self) -> bool:
        return bool(self.unet.config.out_channels == 2 * self.unet.config.in_channels)

    @property
    def sigmas(self) -> NDArray[np.float64]:
        """The noise level of each timestep."""
        # A schedule that ends with no signal at all would have an infinite last level.
        signal = np.cumprod(1 - self.scheduler.betas.double().numpy()).clip(min=2**-32)
        return np.sqrt((1 - signal) / signal)

    def digest(self) -> str:
        """Stands for the weights and the noise process."""
        return files.digest([weights_digest(self.unet), self._process(), self.class_names])

    def _process(self) -> dict[str, Any]:
        return {key: self.scheduler.config[key] for key in _PROCESS_KEYS}

    def to_files(self, weights: dict[str, torch.Tensor]) -> dict[str, bytes]:
        """The folder that `DDPMPipeline.save_pretrained` would write, with these weights."""
        index = {
            "_class_name": "DDPMPipeline",
            "scheduler": ["diffusers", "DDPMScheduler"],
            "unet": ["diffusers", "UNet2DModel"],
        }
        unet = json.loads(self.unet.to_json_string())
        unet.pop("_name_or_path", None)
        names = {_CLASS_NAMES: files.to_json(self.class_names)} if self.class_names else {}
        return names | {
            "model_index.json": files.to_json(index),
            "scheduler/scheduler_config.json": self.scheduler.to_json_string().encode(),
            "unet/config.json": files.to_json(unet),
            f"unet/{_WEIGHTS}": safetensors.torch.save(weights, {"format": "pt"}),
        }


def locate(reference: str) -> Path:
    path = Path(reference)
    if not path.exists():
        if reference.startswith(("/", ".")) or reference.count("/") != 1 or path.parent.is_dir():
            raise Refused(f"{path} does not exist. Give a diffusers folder or a Hub id.")
        return hub.fetch(reference)
    if Folder.find(path):
        folder = Folder.open(path, "fit generator")
        folder.require_intact(folder.require_finished()[0])
    return path


def _config(root: Path, component: str, name: str) -> tuple[Path, dict[str, Any]]:
    """A saved pipeline has a subfolder for each component; older repositories are flat."""
    for folder in (root / component, root):
        if (folder / name).is_file():
            try:
                return folder, json.loads((folder / name).read_bytes())
            except ValueError as error:
                raise Refused(f"{folder / name} is not valid JSON: {error}.") from None
    raise Refused(f"{root} has no {component}/{name}. Give a model in diffusers layout.")


def _require_pixel_ddpm(
    reference: str, root: Path, unet: dict[str, Any], scheduler: dict[str, Any]
) -> None:
    channels, prediction = unet.get("in_channels", 3), scheduler.get("prediction_type", "epsilon")
    faults = {
        "its network is not a UNet2DModel": unet.get("_class_name") != "UNet2DModel",
        "it works on latents": (root / "vae").exists() or (root / "vqvae").exists(),
        "its images have neither 1 nor 3 channels": channels not in (1, 3),
        "its output does not fit its input": unet.get("out_channels", 3)
        not in (channels, 2 * channels),
        "its config has no sample_size": not unet.get("sample_size"),
        "its classes are not an embedding table": unet.get("class_embed_type") is not None,
        "its scheduler has no betas": not {"beta_schedule", "trained_betas"} & set(scheduler),
        "it predicts neither noise, v nor the image": prediction not in _PREDICTIONS,
    }
    for fault, present in faults.items():
        if present:
            raise Refused(f"{reference} is not a pixel-space DDPM: {fault}.")


_WIDTH_MULTIPLES = (1, 2, 2, 2, 4, 4)
_SMALLEST_SIDE = 4


def new_generator(shape: Shape, width: int, dropout: float) -> Generator:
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
    return Generator(unet, scheduler)


def conditioned(generator: Generator, classes: Classes) -> Generator:
    """Add an embedding for each class. They start at zero, so the model's output is unchanged."""
    unet = generator.unet
    unet.class_embedding = torch.nn.Embedding(
        classes.count, unet.time_embedding.linear_2.out_features
    )
    torch.nn.init.zeros_(unet.class_embedding.weight)
    unet.register_to_config(num_class_embeds=classes.count)
    # diffusers leaves out of a saved config's meaning whatever it believes to be a default.
    defaults = set(unet.config.get("_use_default_values", ())) - {"num_class_embeds"}
    unet.register_to_config(_use_default_values=sorted(defaults))
    return Generator(unet, generator.scheduler, list(classes.names) if classes.names else None)
