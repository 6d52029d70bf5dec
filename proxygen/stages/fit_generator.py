"""`proxygen fit generator`"""

from dataclasses import asdict

import torch

from proxygen.backend import Backend, choose_device, own_random_state, seed_globally
from proxygen.errors import Refused
from proxygen.generators.ddpm import Generator, conditioned, new_generator
from proxygen.noise import derive_seed
from proxygen.settings.base import stage
from proxygen.settings.training import FitGenerator
from proxygen.sources.loader import open_real
from proxygen.store.dataset import Dataset
from proxygen.store.splits import RealData
from proxygen.training.batches import Augmentation, Batches, Mixture
from proxygen.training.classifier import is_tiny
from proxygen.training.diffusion import DiffusionJob
from proxygen.training.loop import Trained, finish
from proxygen.training.optimiser import Recipe


@stage(FitGenerator)
def fit_generator(settings: FitGenerator) -> Trained:
    data = open_real(settings.data)
    settings = _with_defaults(settings, data)
    assert settings.batch_size
    device = choose_device(settings.device)
    with own_random_state(device):
        seed_globally(device, derive_seed(settings.seed, "weights"))
        generator, init = _first_weights(settings, data.dataset)
    recipe = Recipe.of(settings)
    batches = Batches(
        data.train,
        None,
        Mixture(settings.batch_size),
        Augmentation(flip=bool(settings.flip)),
        settings.seed,
    )

    def new_job() -> DiffusionJob:
        rows = None
        if generator.classes:
            classes = data.dataset.require_classes()
            rows = classes.positions_in(
                generator.classes, mine=settings.data, theirs=str(settings.init)
            )
        pixel_passes = 3 * recipe.steps * batches.mixture.size * generator.shape.area
        backend = Backend.choose(settings, half=torch.bfloat16, pixel_passes=pixel_passes)
        return DiffusionJob(generator, rows, batches, recipe, backend)

    chosen = settings.pick("batch_size", "flip", "conditional", "width", "dropout")
    fingerprint = {"data": data.digest, "init": init, **asdict(recipe), **chosen}
    return finish(settings, "fit generator", fingerprint, new_job)


def _with_defaults(settings: FitGenerator, data: RealData) -> FitGenerator:
    count, tiny = len(data.train), is_tiny(data.dataset.shape)
    width = 32 if tiny or count < 5_000 else 64 if count < 20_000 else 128
    settings = settings.with_defaults(
        width=None if settings.init else width,
        batch_size=64 if count < 5_000 else 128,
        flip=not tiny,
        optimizer="adamw",
        weight_decay=0.0,
        schedule="cosine",
        warmup=0.05,
    )
    assert settings.batch_size
    epochs = 20 if settings.init else 80 if tiny else 300
    return settings.with_defaults(
        steps=max(1_000, epochs * count // settings.batch_size),
        # Wider networks need smaller steps, and trained ones smaller still.
        lr=0.064 / settings.width if settings.width else 1e-4,
    )


def _first_weights(settings: FitGenerator, dataset: Dataset) -> tuple[Generator, str | None]:
    """The generator to train, and the digest of the model that it starts from."""
    if settings.init:
        generator = Generator.load(settings.init, dropout=settings.dropout)
        if generator.shape != dataset.shape:
            raise Refused(
                f"{settings.init} makes images of size {generator.shape}, but {dataset.name} has "
                f"{dataset.shape}. Resize them with `proxygen import --size`."
            )
    else:
        assert settings.width
        generator = new_generator(dataset.shape, settings.width, settings.dropout)
    init = settings.init and generator.digest()
    if settings.conditional and not generator.classes:
        generator = conditioned(generator, dataset.require_classes())
    return generator, init
