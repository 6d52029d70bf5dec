"""Generators by reference: a Hub id, or a folder in diffusers layout."""

import json
from pathlib import Path
from typing import Any

from diffusers import DDPMScheduler, UNet2DModel
from safetensors import SafetensorError

from proxygen import hub
from proxygen.errors import Refused
from proxygen.generators.ddpm import CLASS_NAMES, DDPM, PROCESS_KEYS
from proxygen.store.folder import Folder

_PREDICTIONS = ("epsilon", "v_prediction", "sample")


def load_generator(reference: str, **overrides: Any) -> DDPM:
    """Load a Hub id or a folder. `overrides` replace entries of the UNet's configuration."""
    root = _locate(reference)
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
            for key in PROCESS_KEYS
            if scheduler_config.get(key) is not None
        }
        scheduler = DDPMScheduler(**process)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise Refused(f"Cannot load {reference}: {error}") from None
    if report["missing_keys"]:
        raise Refused(f"{reference} lacks weights, such as {sorted(report['missing_keys'])[0]}.")
    names = root / CLASS_NAMES
    return DDPM(unet.float(), scheduler, json.loads(names.read_bytes()) if names.exists() else None)


def _locate(reference: str) -> Path:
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
