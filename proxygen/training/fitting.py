"""Fitting a classifier to one dataset: a labeller, a feature network or a discriminator."""

from dataclasses import asdict

from proxygen.attacks.threat import Threat
from proxygen.methods.natural import Natural
from proxygen.methods.pgd import PGD
from proxygen.settings.training import FitClassifier
from proxygen.store.splits import RealData
from proxygen.training.batches import Augmentation, Batches, Mixture
from proxygen.training.outcome import Trained, finish
from proxygen.training.planning import LABELLER_EPOCHS, ClassifierPlan, with_classifier_defaults

_ATTACK_STEPS = 5


def fit(settings: FitClassifier, data: RealData, threat: Threat | None = None) -> Trained:
    """Given a threat model, it trains on PGD examples."""
    method = PGD() if threat else Natural()
    settings = with_classifier_defaults(settings, data, method, epochs=LABELLER_EPOCHS)
    assert settings.batch_size
    augmentation = Augmentation(**settings.pick("crop", "flip"))
    batches = Batches(data.train, None, Mixture(settings.batch_size), augmentation, settings.seed)
    plan = ClassifierPlan(settings, data, method, batches, threat)
    fingerprint = {"data": data.digest, **plan.fingerprint(), **(asdict(threat) if threat else {})}
    attack = {"full_threat": threat, "attack_steps": _ATTACK_STEPS} if threat else {}
    return finish(settings, "fit classifier", fingerprint, lambda: plan.job(passes=3, **attack))
