"""`proxygen fit classifier`"""

from proxygen.commands import stage
from proxygen.settings.training import FitClassifier
from proxygen.sources.loader import open_real
from proxygen.training import classifier
from proxygen.training.loop import Trained


@stage(FitClassifier)
def fit_classifier(settings: FitClassifier) -> Trained:
    return classifier.fit_classifier(settings, open_real(settings.data))
