"""`proxygen train`"""

from dataclasses import replace

from proxygen.attacks.threat import Threat
from proxygen.classifiers.frozen import backend_for, for_inference
from proxygen.classifiers.initial import initial_classifier, with_init
from proxygen.classifiers.loading import (
    align_classes,
    classifier_digest,
    ledger_of,
    load_onto,
    neighbours_digest,
)
from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.methods.method import Learner, Method
from proxygen.methods.registry import load_method, method_identity, method_neighbours
from proxygen.progress import log
from proxygen.settings.training import OPTION, Train
from proxygen.sources.loader import open_images, open_real
from proxygen.store import files
from proxygen.store.dataset import Dataset
from proxygen.store.folder import Folder
from proxygen.store.inputs import link, synthetic_as_started
from proxygen.training.batches import Augmentation, Batches, Mixture
from proxygen.training.classifier import ClassifierJob, classifier_backend, passes_a_step
from proxygen.training.defaults import (
    ROBUST_EPOCHS,
    with_classifier_defaults,
    with_threat_defaults,
)
from proxygen.training.loop import Setup, Trained, already_trained, run_training
from proxygen.training.partition import partition


@stage(Train)
def train(settings: Train) -> Trained:
    return run_training(set_up(settings))


def set_up(settings: Train) -> Setup | Trained:
    # The method, the data, the defaults that suit them, and the first weights.
    started = Folder.find(settings.out)
    method = _method(settings, started)
    data, synthetic = open_real(settings.real), _open_synthetic(settings, started)
    sources = [load_onto(reference, settings.device) for reference in settings.frozen]
    settings, init = with_init(settings, data.dataset, started)
    settings = with_classifier_defaults(
        settings, data, method, epochs=ROBUST_EPOCHS, init=init.model
    )
    settings = with_threat_defaults(
        settings, data.dataset.shape, method, init.model.threat if init.model else None
    )
    threat = settings.build(Threat)
    model = initial_classifier(settings, data, threat, init.model)

    # What the folder records, by which a later call knows it for the same run.
    assert settings.batch_size
    fraction = settings.synthetic_fraction if synthetic else 0
    mixture = Mixture.of(settings.batch_size, fraction, settings.gamma)
    real_shares = bool(mixture.synthetic) and settings.synthetic_shares == "real"
    align_classes(sources, [data.dataset])
    neighbours = [*method_neighbours(method), *filter(None, [neighbours_digest(sources)])]
    fingerprint = settings.fingerprint(
        real=data.digest,
        arch=model.arch,
        init=init.digest,
        synthetic=[dataset.digest for dataset in synthetic],
        frozen=[classifier_digest(source) for source in sources],
        neighbours=files.digest(neighbours) if neighbours else None,
        synthetic_fraction=mixture.synthetic / mixture.size,
        gamma=mixture.gamma,
        synthetic_shares="real" if real_shares else None,
        method=method_identity(settings.method),
        **{OPTION + name: value for name, value in method.fingerprint().items()},
    )
    if trained := already_trained(settings.out, "train", fingerprint):
        return trained

    # The images that it may learn from, and their batches.
    images = partition(data, started, synthetic, [ledger_of(sources), init.ledger])
    augmentation, seed = settings.build(Augmentation), init.data_seed(settings.seed)
    batches = Batches(images.train, images.synthetic, mixture, augmentation, seed, real_shares)
    facts = {
        "synthetic": [link(settings.out, reference) for reference in settings.synthetic],
        "synthetic_shards": [len(dataset.shards) for dataset in synthetic],
    }

    # Where it runs, and how it is attacked.
    log.info(
        f"Training {model.name} with {settings.method} at {threat}, "
        f"on {mixture.real} real and {mixture.synthetic} synthetic images a step."
    )
    if not method.compilable:
        settings = replace(settings, compile=False)
    assert settings.attack_steps
    backend = classifier_backend(settings, model, passes_a_step(method, settings.attack_steps))
    learner = settings.build(
        Learner,
        model=model,
        backend=backend,
        full_threat=threat,
        full_attack_steps=settings.attack_steps,
        attack_in_train_mode=settings.attack_mode == "train",
        sources=[
            for_inference(each, backend_for([each], data.dataset.shape, backend))
            for each in sources
        ],
    )

    job = ClassifierJob(learner, method, settings, images)
    return Setup(job, batches, images, settings, "train", fingerprint, facts)


def _method(settings: Train, started: Folder | None) -> Method:
    """Options that are left open take the values that the folder was started with."""
    options, earlier = settings.option or {}, {}
    if started and started.stage == "train":
        earlier = settings.from_fingerprint(started.fingerprint)["option"]
        if started.fingerprint["method"] != method_identity(settings.method) and options == earlier:
            options = {}  # they are another method's, for which the folder will be refused
    method = load_method(settings.method, options, earlier)
    if bool(settings.frozen) != (method.name == "ensemble"):
        raise Refused("--method ensemble needs --frozen models, and no other method takes them.")
    if settings.awp and type(method).gradients is not Method.gradients:
        raise Refused(
            f"--awp cannot wrap --method {settings.method}, which takes its own gradients. "
            "Use one such as pgd, trades, mart or nfgsm."
        )
    return method


def _open_synthetic(settings: Train, started: Folder | None) -> list[Dataset]:
    """A run keeps the shards that it started with, though their pool may have changed since."""
    kept = synthetic_as_started(started, settings.synthetic)
    return [
        open_images(reference) if dataset is None else dataset
        for reference, dataset in zip(settings.synthetic, kept, strict=True)
    ]
