"""Generators by reference: a Hub id, a folder, a snapshot, or a user's function."""

import json
from pathlib import Path
from typing import Any

from diffusers import DDPMScheduler, UNet2DModel
from safetensors import SafetensorError

from proxygen import hub
from proxygen.backend import choose_device
from proxygen.errors import Refused
from proxygen.generators.ddpm import (
    CLASS_NAMES,
    DDPM,
    PROCESS_KEYS,
    THRESHOLDING_KEYS,
    count_classes,
)
from proxygen.generators.edm import EDM, PatchDiffusion
from proxygen.generators.generator import OTHER_WAYS, Diffusion, Generator
from proxygen.generators.plugin import PluginGenerator
from proxygen.generators.snapshots import read_snapshot
from proxygen.store.cache import local_copy
from proxygen.store.folder import Folder
from proxygen.store.locks import LOCKS

_PREDICTIONS = ("epsilon", "v_prediction", "sample")
# In order of preference, each as its variant and its ending.
_WEIGHTS = [(variant, end) for variant in (None, "fp16") for end in ("safetensors", "bin")]


def load_generator(
    reference: str, device: str | None = None, classes: int | None = None
) -> Generator:
    """`classes` is their count, for a model that takes any number as its class."""
    file, _, function = reference.rpartition(":")
    if file.endswith(".py"):
        return PluginGenerator(Path(file), function, choose_device(device))
    return load_diffusion(reference, classes=classes)


def load_diffusion(
    reference: str, *, classes: int | None = None, dropout: float | None = None
) -> Diffusion:
    if reference.endswith(".py"):
        raise Refused(f"Name the function that builds the generator, as in {reference}:load.")
    if reference.rpartition(":")[0].endswith(".py"):
        raise Refused(f"{reference} is a plug-in, which proxygen can sample but not train.")
    if reference.endswith(".pkl") and not Path(reference).is_dir():
        return read_snapshot(local_copy(Path(reference)), dropout=dropout or 0.0)
    root = _locate(reference)
    for family in (EDM, PatchDiffusion):
        if (root / family.description_file).is_file():
            return family.load(root, dropout or 0.0)
    return _from_diffusers(
        reference, root, classes, {} if dropout is None else {"dropout": dropout}
    )


def _from_diffusers(
    reference: str, root: Path, classes: int | None, overrides: dict[str, Any]
) -> DDPM:
    unet_folder, unet_config = _config(root, "unet", "config.json")
    _, scheduler_config = _config(root, "scheduler", "scheduler_config.json")
    _require_pixel_ddpm(reference, root, unet_config, scheduler_config)
    variant, ending = _weights_in(unet_folder, reference)
    try:
        # diffusers reads a .bin with torch's weights-only loader, which executes nothing.
        unet, report = UNet2DModel.from_pretrained(
            unet_folder,
            variant=variant,
            use_safetensors=ending == "safetensors",
            low_cpu_mem_usage=False,
            output_loading_info=True,
            **overrides,
        )
        process = {
            key: scheduler_config[key]
            for key in PROCESS_KEYS + THRESHOLDING_KEYS
            if scheduler_config.get(key) is not None
        }
        scheduler = DDPMScheduler(**process)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise Refused(f"Cannot load {reference}: {error}") from None
    if report["missing_keys"]:
        raise Refused(f"{reference} lacks weights, such as {sorted(report['missing_keys'])[0]}.")

    path = root / CLASS_NAMES
    names = json.loads(path.read_bytes()) if path.exists() else None
    if unet.config.class_embed_type == "timestep" and not unet.config.num_class_embeds:
        if not (count := len(names) if names else classes):
            raise Refused(f"{reference} does not say how many classes it knows. Give --classes.")
        count_classes(unet, count)
    return DDPM(unet.float(), scheduler, names)


def _weights_in(folder: Path, reference: str) -> tuple[str | None, str]:
    for variant, ending in _WEIGHTS:
        name = f"diffusion_pytorch_model{f'.{variant}' if variant else ''}"
        if any(folder.glob(f"{name}.{ending}")) or any(folder.glob(f"{name}-*.{ending}")):
            return variant, ending
    raise Refused(f"{reference} has no diffusion_pytorch_model.safetensors or .bin.")


def _locate(reference: str) -> Path:
    path = local_copy(Path(reference), without=(LOCKS, "checkpoints", "tensorboard"))
    if not path.exists():
        if not hub.is_id(reference):
            raise Refused(f"{path} does not exist. Give a generator's folder or a Hub id.")
        return hub.fetch(reference, otherwise="*diffusion_pytorch_model*.bin")
    if folder := Folder.find(path):
        if "family" not in folder.facts:
            Folder.open(path, "fit generator")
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
    raise Refused(
        f"{root} has no {component}/{name}. Give a model in diffusers layout. {OTHER_WAYS}"
    )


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
        "it takes embeddings, not classes": unet.get("class_embed_type") not in (None, "timestep"),
        "its scheduler has no betas": not {"beta_schedule", "trained_betas"} & set(scheduler),
        "it predicts neither noise, v nor the image": prediction not in _PREDICTIONS,
    }
    for fault, present in faults.items():
        if present:
            raise Refused(f"{reference} is not a pixel-space DDPM: {fault}. {OTHER_WAYS}")
