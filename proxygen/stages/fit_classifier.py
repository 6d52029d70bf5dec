"""`proxygen fit classifier`"""

from proxygen.methods.natural import Natural
from proxygen.settings.base import stage
from proxygen.settings.training import FitClassifier
from proxygen.sources.opening import open_real
from proxygen.training.batches import Augmentation, Batches, Mixture
from proxygen.training.outcome import Trained, finish
from proxygen.training.planning import ClassifierPlan, with_classifier_defaults


@stage(FitClassifier)
def fit_classifier(settings: FitClassifier) -> Trained:
    data, method = open_real(settings.data), Natural()
    settings = with_classifier_defaults(settings, data, method, epochs=50)
    assert settings.batch_size
    augmentation = Augmentation(**settings.pick("crop", "flip"))
    batches = Batches(data.train, None, Mixture(settings.batch_size), augmentation, settings.seed)
    plan = ClassifierPlan(settings, data, method, batches)
    fingerprint = {"data": data.digest, **plan.fingerprint()}
    return finish(settings, "fit classifier", fingerprint, lambda: plan.job(passes=3))
