"""`proxygen fit classifier`"""

from proxygen.settings.base import stage
from proxygen.settings.training import FitClassifier
from proxygen.sources.loader import open_real
from proxygen.training.classifier import fit
from proxygen.training.loop import Trained


@stage(FitClassifier)
def fit_classifier(settings: FitClassifier) -> Trained:
    return fit(settings, open_real(settings.data))
