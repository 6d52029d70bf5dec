"""`proxygen fit classifier`"""

from proxygen.settings.base import stage
from proxygen.settings.training import FitClassifier
from proxygen.sources.opening import open_real
from proxygen.training.fitting import fit
from proxygen.training.outcome import Trained


@stage(FitClassifier)
def fit_classifier(settings: FitClassifier) -> Trained:
    return fit(settings, open_real(settings.data))
