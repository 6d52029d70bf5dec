"""Which images a model is scored on: never one that it, or a model behind it, learnt from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from proxygen.classifiers.classifier import Classifier
from proxygen.classifiers.loading import folders_behind, ledger_of
from proxygen.errors import Refused
from proxygen.evaluation.intervals import chance_of_at_least
from proxygen.sources.loader import open_real, open_splits, trained_on
from proxygen.sources.source import WHOLE
from proxygen.store import ledger as ledgers
from proxygen.store.dataset import Dataset
from proxygen.store.folder import LEDGER
from proxygen.store.ledger import HELD_OUT, LEARNT, VALIDATED, Ledger
from proxygen.store.marks import Marks, marks_of, two_nearest
from proxygen.store.reader import Reader
from proxygen.store.splits import RealData, Subset

_SAMPLE = 400
# Few new images are twice as near to one learnt image as to any other.
_NEAR_SHARE_ALLOWED = 0.25


@dataclass(frozen=True)
class Scored:
    images: Subset  # in the order in which they are taken
    dataset: Dataset
    description: str
    # Whether they are the data's own test images, or the fixed ones that it gives up.
    is_whole_test: bool = False
    # The training images of the data, if nothing is known of the model's.
    perhaps_learnt: Subset | None = None


def images_to_score(
    model: Classifier, reference: str, split: str | None = None, told: Sequence[str] = ()
) -> Scored:
    """`split` overrides the choice. `told` is data on which the user says the model trained."""
    splits = {name: each for name, each in open_splits(reference).items() if each.classes}
    if not splits:
        raise Refused(f"{reference} has no labels, so nothing can be scored on it.")
    main = splits.get(WHOLE) or splits.get("train")
    data = RealData(main, splits.get("validation"), splits.get("test")) if main else None
    ledger = known_ledger(model, data, told)
    for each in splits.values():
        if set(Ledger.of(each.folder).drawn_from) & set(ledger.pools):
            raise Refused(f"{model.name} learnt from the pool behind {reference}. Give other data.")

    choice = _Choice(model.name, reference, splits, data, ledger)
    if split:
        return choice.asked_for(split)
    if "test" in splits:
        return choice.of_split("test")
    if held_out := choice.held_out():
        return held_out
    if "validation" in splits:
        return choice.of_split("validation")
    if WHOLE not in splits and not ledger:
        raise Refused(
            f"Only the training split of {reference} has labels, and {model.name} may have learnt "
            "from it. Give --split train if it did not."
        )
    return choice.of_split(WHOLE if WHOLE in splits else "train")


def known_ledger(model: Classifier, data: RealData | None, told: Sequence[str]) -> Ledger:
    ledger, stated = ledger_of([model]), list(map(open_real, told))
    listed = [each for each in filter(None, [data]) if each.digest in ledger.unlisted] + stated
    if set(ledger.unlisted) - {each.digest for each in listed}:
        raise ledgers.refuse_unlisted(model.name)
    ledger = reduce(or_, [*(each.as_ledger() for each in listed), ledger])

    # The first release did not list synthetic images either, nor keep held-out ones out of them.
    for folder in folders_behind(model):
        for pool in trained_on(folder) if LEDGER not in folder.facts else ():
            if pool and not Ledger.of(pool.folder).drawn_from:
                ledger = ledger.adding(LEARNT, marks_of(map(pool.read, pool.shards)))
    return ledger


@dataclass(frozen=True)
class _Choice:
    model: str
    reference: str
    splits: dict[str, Dataset]  # those with labels
    data: RealData | None
    ledger: Ledger

    def asked_for(self, split: str) -> Scored:
        # Data with no validation split gives up the same fixed images as it does to a training.
        if split == "validation" and self.data and (self.ledger or split not in self.splits):
            images = self.data.validation
            dataset = self.data.validation_dataset or self.data.dataset
            return self._unseen(
                images, dataset, f"the validation images of {self.reference}", (LEARNT,)
            )
        if split not in self.splits and (split, WHOLE in self.splits) != ("train", True):
            raise Refused(f"{self.reference} has no labelled {split} split. Leave out --split.")
        return self.of_split(split if split in self.splits else WHOLE)

    def of_split(self, split: str) -> Scored:
        dataset = self.splits[split]
        images = _in_fair_order(Reader([dataset], like=self.data.dataset if self.data else None))
        title = f"the {split} split of {self.reference}" if split else f"all of {self.reference}"
        scored = self._unseen(images, dataset, title)
        is_whole_test = split == "test" and len(scored.images) == len(images)
        others = self.data and not self.ledger and dataset is not self.data.dataset
        train = Subset.whole(Reader([self.splits["train"]])) if others else None
        return Scored(scored.images, dataset, scored.description, is_whole_test, train)

    def held_out(self) -> Scored | None:
        """The images that the model held out, if this is the data that it trained on."""
        if not (self.data and self.ledger.lists):
            return None
        title, ledger = f"the held-out images of {self.reference}", self.ledger
        if self.data.has_test:
            fixed = marks_of(self.data.test.pieces())
            held = sum(map(len, ledger.read(HELD_OUT)))
            if held == len(fixed) and (ledger.holds(fixed, HELD_OUT) & ~ledger.saw(fixed)).all():
                return Scored(self.data.test, self.data.dataset, title, is_whole_test=True)

        reader = self.data.train.reader
        every = marks_of(Subset.whole(reader).pieces())
        own = ledger.holds(every, HELD_OUT) & ~ledger.holds(every, LEARNT, VALIDATED)
        if not (own.any() and ledger.holds(every, LEARNT).any()):
            return None
        # Training left out the second of two equal images, and so does this.
        _, firsts = np.unique(every["exact"][own], return_index=True)
        positions = np.sort(np.flatnonzero(own)[firsts])
        return Scored(Subset.at_random(reader, positions), self.data.dataset, title)

    def _unseen(
        self,
        images: Subset,
        dataset: Dataset,
        title: str,
        roles: tuple[str, ...] = (LEARNT, VALIDATED),
    ) -> Scored:
        if not self.ledger.lists:
            return Scored(images, dataset, title)
        marks = marks_of(images.pieces())
        seen = self.ledger.saw(marks, roles)
        if seen.all():
            raise Refused(
                f"{self.model}, or a model behind it, learnt from or was chosen on every image of "
                f"{title.removeprefix('all of ')}. Give data that it has not seen."
            )
        if seen.any():
            title += f", less {seen.sum():,} that it had seen"
        self._refuse_altered(marks[~seen])
        return Scored(images.where(~seen), dataset, title)

    def _refuse_altered(self, marks: Marks) -> None:
        """Some altered copies escape any threshold, so a set full of them cannot be used."""
        unknown = marks[~self.ledger.holds(marks, VALIDATED, HELD_OUT)][:_SAMPLE]
        first, second = two_nearest(unknown, self.ledger.reference()).T
        near = np.sum(2 * first < second)
        if len(unknown) and chance_of_at_least(near, len(unknown), _NEAR_SHARE_ALLOWED) < 1e-3:
            raise Refused(
                f"{self.reference} seems to hold resized or recompressed copies of images that "
                f"{self.model} learnt from. Give the data as it was then, or only new images."
            )


def _in_fair_order(reader: Reader) -> Subset:
    """Their stored order, unless the first ones would be of one class."""
    assert reader.classes
    changes = sum(np.count_nonzero(np.diff(piece)) for piece in reader.labels())
    if changes < max(reader.classes.count, len(reader) / 10):
        return Subset.at_random(reader, np.arange(len(reader)))
    return Subset.whole(reader)
