"""Generators that are about to be trained."""

import torch
from diffusers import DDPMScheduler, UNet2DModel

from proxygen.diffusion.generator import Generator
from proxygen.store.classes import Classes
from proxygen.store.records import Shape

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
