"""`proxygen fit generator`"""

from pathlib import Path

from proxygen.backend import first_weights
from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.generators.ddpm import new_generator
from proxygen.generators.edm import PatchDiffusion
from proxygen.generators.generator import Diffusion
from proxygen.generators.loading import load_diffusion
from proxygen.settings.training import FitGenerator
from proxygen.sources.loader import open_real
from proxygen.store.dataset import Dataset
from proxygen.store.folder import Folder
from proxygen.store.ledger import Ledger
from proxygen.training.batches import Augmentation, Batches, Mixture
from proxygen.training.defaults import with_generator_defaults
from proxygen.training.diffusion import DiffusionJob
from proxygen.training.loop import Setup, Trained, already_trained, run_training
from proxygen.training.partition import partition


@stage(FitGenerator)
def fit_generator(settings: FitGenerator) -> Trained:
    return run_training(set_up(settings))


def set_up(settings: FitGenerator) -> Setup | Trained:
    data = open_real(settings.data)
    settings = with_generator_defaults(settings, data)
    with first_weights(settings.seed):
        generator, origin = _initial_generator(settings, data.dataset)
    arch = None if settings.arch == "unet" else settings.arch  # the same whether named or not
    fingerprint = settings.fingerprint(data=data.digest, arch=arch, **origin)
    if trained := already_trained(settings.out, "fit generator", fingerprint):
        return trained

    rows = None
    if generator.classes:
        classes = data.dataset.require_classes()
        rows = classes.positions_in(
            generator.classes, mine=settings.data, theirs=str(settings.init)
        )
    job = DiffusionJob(generator, rows, settings)
    assert settings.batch_size
    start = Ledger.of(Folder.find(Path(settings.init)) if settings.init else None)
    images = partition(data, Folder.find(settings.out), sources=[start])
    batches = Batches(
        images.train,
        None,
        Mixture(settings.batch_size),
        settings.build(Augmentation),
        settings.seed,
    )
    return Setup(job, batches, images, settings, "fit generator", fingerprint)


def _initial_generator(
    settings: FitGenerator, dataset: Dataset
) -> tuple[Diffusion, dict[str, str]]:
    """The generator to train, and the digests of the model that it starts from."""
    if settings.init:
        classes = dataset.classes.count if dataset.classes else None
        generator = load_diffusion(settings.init, classes=classes, dropout=settings.dropout)
        if generator.distilled and settings.steps:
            raise Refused(
                f"{settings.init} is distilled to one step, which a denoising loss would undo. "
                "Sample it as it is, or start from the EDM network that taught it."
            )
        if generator.shape != dataset.shape:
            raise Refused(
                f"{settings.init} makes images of size {generator.shape}, but {dataset.name} has "
                f"{dataset.shape}. Resize them with `proxygen import --size`."
            )
    else:
        assert settings.width and settings.dropout is not None
        new = PatchDiffusion.new if settings.arch == "patch" else new_generator
        generator = new(dataset.shape, settings.width, settings.dropout)
    origin = (
        {"init": generator.digest(), "config": generator.config_digest()} if settings.init else {}
    )
    if settings.conditional and not generator.classes:
        generator = generator.conditioned(dataset.require_classes())
    return generator, origin
