"""`proxygen fit classifier`"""

from proxygen.commands import stage
from proxygen.settings.training import FitClassifier
from proxygen.sources.loader import open_real
from proxygen.training.classifier import set_up_classifier
from proxygen.training.loop import Setup, Trained, run_training


@stage(FitClassifier)
def fit_classifier(settings: FitClassifier) -> Trained:
    return run_training(set_up(settings))


def set_up(settings: FitClassifier) -> Setup | Trained:
    return set_up_classifier(settings, open_real(settings.data))
