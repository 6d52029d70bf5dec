"""`proxygen train`"""

from dataclasses import asdict

from proxygen.attacks.threat import Threat
from proxygen.classifiers.frozen import for_inference
from proxygen.classifiers.loading import align_classes, classifier_digest, load_classifier
from proxygen.errors import Refused
from proxygen.methods.registry import load_method, method_identity
from proxygen.progress import log
from proxygen.settings.base import stage
from proxygen.settings.training import Train
from proxygen.sources.loader import open_images, open_real
from proxygen.store.dataset import Dataset
from proxygen.store.folder import Folder
from proxygen.store.inputs import link, started_with
from proxygen.store.reader import Reader
from proxygen.store.splits import Subset
from proxygen.training.batches import Augmentation, Batches, Mixture
from proxygen.training.classifier import (
    ROBUST_EPOCHS,
    ClassifierJob,
    ClassifierPlan,
    with_classifier_defaults,
)
from proxygen.training.loop import Trained, finish

_DEFAULT_EPS = {"linf": 8 / 255, "l2": 0.5}


@stage(Train)
def train(settings: Train) -> Trained:
    method = load_method(settings.method, settings.option or {})
    if settings.norm == "l2" and not method.supports_l2:
        raise Refused(
            f"--method {settings.method} is defined for L∞ only. Use pgd or trades for L2."
        )
    if bool(settings.frozen) != (method.name == "ensemble"):
        raise Refused("--method ensemble needs --frozen models, and no other method takes them.")
    data = open_real(settings.real)
    synthetic = _open_synthetic(settings)
    sources = [load_classifier(reference) for reference in settings.frozen]
    settings = with_classifier_defaults(settings, data, method, epochs=ROBUST_EPOCHS)
    assert settings.batch_size

    threat = Threat(settings.norm, settings.eps or _DEFAULT_EPS[settings.norm])
    mixture = Mixture.of(
        settings.batch_size, settings.synthetic_fraction * bool(synthetic), settings.gamma
    )
    batches = Batches(
        data.train,
        Subset.whole(Reader(synthetic, like=data.dataset)) if synthetic else None,
        mixture,
        Augmentation(**settings.pick("crop", "flip"), synthetic=settings.augment_synthetic),
        settings.seed,
    )
    plan = ClassifierPlan(settings, data, method, batches, threat)

    def new_job() -> ClassifierJob:
        log.info(
            f"Training {settings.arch} with {settings.method} at {threat}, "
            f"on {mixture.real} real and {mixture.synthetic} synthetic images a step."
        )
        job = plan.job(
            passes=2 * settings.attack_steps + 3,
            full_threat=threat,
            attack_in_train_mode=settings.attack_mode == "train",
            **settings.pick("eps_warmup", "attack_steps"),
        )
        align_classes(sources, [data.dataset])
        job.learner.sources += [for_inference(source, job.backend) for source in sources]
        return job

    fingerprint = {
        "real": data.digest,
        "synthetic": [dataset.digest for dataset in synthetic],
        "synthetic_fraction": mixture.synthetic / mixture.size,
        "gamma": mixture.gamma,
        "method": method_identity(settings.method),
        **{f"option.{name}": value for name, value in asdict(method).items()},
        "frozen": [classifier_digest(source) for source in sources],
        **asdict(threat),
        **settings.pick("eps_warmup", "attack_steps", "attack_mode", "augment_synthetic"),
        **plan.fingerprint(),
    }
    facts = {
        "synthetic": [link(settings.out, reference) for reference in settings.synthetic],
        "synthetic_shards": [len(dataset.shards) for dataset in synthetic],
    }
    return finish(settings, "train", fingerprint, new_job, facts)


def _open_synthetic(settings: Train) -> list[Dataset]:
    """A run keeps the shards that it started with, though their pool may have changed since."""
    started = started_with(Folder.find(settings.out), settings.synthetic)
    return [
        open_images(reference) if dataset is None else dataset
        for reference, dataset in zip(settings.synthetic, started, strict=True)
    ]
