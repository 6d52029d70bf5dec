"""`proxygen certify`"""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from proxygen.commands import stage
from proxygen.evaluation.certification import ABSTAINED, Smoothed
from proxygen.evaluation.intervals import wilson, with_interval
from proxygen.evaluation.runner import AWAITING_OTHERS, Evaluation
from proxygen.evaluation.verdicts import Evaluator
from proxygen.noise import derive_seed
from proxygen.settings.inference import Certify
from proxygen.tables import table

# In units of σ. With 100,000 draws, no radius can pass 3.8.
_RADII = (0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5)


@dataclass(frozen=True)
class Certified:
    sigma: float
    complete: bool = False  # until every worker is done, nothing below is filled in
    count: int = 0
    scored_on: str = ""
    abstained: int = 0
    mean_radius: float = 0.0  # with 0 for each image that is wrong or abstained on
    curve: list[dict[str, Any]] = field(default_factory=list)  # radius, accuracy, interval

    def __str__(self) -> str:
        if not self.complete:
            return AWAITING_OTHERS
        rows = [
            [f"{row['radius']:g}", with_interval(row["accuracy"], row["interval"])]
            for row in self.curve
        ]
        return (
            f"{table(['L2 radius', 'certified accuracy'], rows)}\n"
            f"mean radius {self.mean_radius:.3f} at σ = {self.sigma:g}, with "
            f"{self.abstained:,} abstentions, on {self.scored_on}"
        )


@stage(Certify)
def certify(settings: Certify) -> Certified:
    evaluation = Evaluation(settings, rows=settings.draws)
    sigma = settings.noise_for(evaluation.model.noise_sigma)
    smoothed = Smoothed(evaluation.network, evaluation.batcher, evaluation.classes.count, sigma)

    def measure(evaluator: Evaluator) -> dict[str, Any]:
        certificates = [
            smoothed.certify(
                image, seed=derive_seed(settings.seed, number), **settings.pick("draws", "alpha")
            )
            for image, number in zip(
                evaluation.backend.images(evaluator.pixels), evaluator.numbers.tolist(), strict=True
            )
        ]
        predictions, radii = zip(*certificates, strict=True)
        return {"prediction": np.array(predictions), "radius": np.array(radii)}

    with evaluation.claimed("certify", sigma=sigma) as folder:
        results = evaluation.results(folder, measure)
    if results is None:
        return Certified(sigma)
    labels, predictions, radii = (
        results[name].to_numpy() for name in ("label", "prediction", "radius")
    )
    correct, count = predictions == labels, len(results)
    hits = {
        sigma * multiple: int(np.sum(correct & (radii >= sigma * multiple))) for multiple in _RADII
    }
    summary = Certified(
        sigma,
        complete=True,
        count=count,
        scored_on=evaluation.scored_on,
        abstained=int(np.sum(predictions == ABSTAINED)),
        mean_radius=float(np.mean(radii * correct)),
        curve=[
            {"radius": radius, "accuracy": n / count, "interval": wilson(n, count)}
            for radius, n in hits.items()
        ],
    )
    evaluation.record(asdict(summary))
    return summary
