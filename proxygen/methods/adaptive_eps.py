import torch
from torch import Tensor

from proxygen.attacks.pgd import wrong_class_odds
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class AdaptiveEps(Method):
    """Balaji et al. 2019: each image has a radius of its own, as large as it can bear."""

    name = "adaptive-eps"
    warmup: float = setting(
        "The share of steps at the common ε.", default=0.05, at_least=0, at_most=1
    )
    probe: float = setting("How far a radius is probed, in units of ε.", default=1.9 / 8, above=0)
    smoothing: float = setting(
        "How far it then moves to the choice.", default=0.1, above=0, at_most=1
    )

    def start(self, learner: Learner) -> None:
        # In units of ε.
        learner.state["radii"] = learner.zeros(learner.real_count) + 1

    def phase(self, learner: Learner) -> str:
        return "warm-up" if learner.progress <= self.warmup else "adapting"

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        if self.phase(learner) == "warm-up":
            return learner.pgd(batch)
        frozen, table = learner.frozen(), learner.state["radii"]

        def within(radii: Tensor) -> Tensor:
            threat, objective = learner.threat.stretched(radii), wrong_class_odds(batch.labels)
            start = threat.start(batch.images, batch)
            return learner.ascend(start, batch, frozen, objective, threat)

        def is_right(images: Tensor) -> Tensor:
            with torch.no_grad():
                return frozen(images).argmax(dim=1) == batch.labels

        # A synthetic image is seen about once, so it starts from the mean.
        radii = table[batch.real_rows].where(batch.real_rows >= 0, table.mean())
        choice = (radii - self.probe).clamp_min(0)
        for candidate in (radii, radii + self.probe):
            choice = candidate.where(is_right(within(candidate)), choice)
        right = is_right(batch.images)
        radii = radii.lerp(choice * right, self.smoothing)

        # A row that comes twice takes the mean, and synthetic images land in a spare last cell.
        rows, spare = batch.gather(batch.real_rows) % (len(table) + 1), table.new_zeros(1)
        table.copy_(
            torch.cat([table, spare]).scatter_reduce(
                0, rows, batch.gather(radii), "mean", include_self=False
            )[:-1]
        )
        return within(radii * right)
