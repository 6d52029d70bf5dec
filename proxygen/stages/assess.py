"""`proxygen assess`"""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from proxygen.assessment import features
from proxygen.assessment.arc import DISCRIMINATORS, arc
from proxygen.assessment.copies import CopyDetector
from proxygen.assessment.measures import measure_rows
from proxygen.assessment.robustness import decompose
from proxygen.assessment.wasserstein import conditional_wasserstein
from proxygen.backend import Backend, choose_device
from proxygen.classifiers.classifier import Classifier
from proxygen.classifiers.loading import (
    align_classes,
    classifier_digest,
    load_classifier,
    load_onto,
    neighbours_digest,
)
from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.evaluation.intervals import Estimate
from proxygen.evaluation.scoring import Scored, images_to_score
from proxygen.progress import log
from proxygen.settings.common import Norm
from proxygen.settings.inference import Assess
from proxygen.settings.training import FitClassifier
from proxygen.sources.loader import open_images, open_real
from proxygen.store import files
from proxygen.store.cache import local_copy
from proxygen.store.folder import SUMMARY, Folder
from proxygen.store.reader import Reader
from proxygen.store.receipts import Part
from proxygen.store.records import Bytes, Images
from proxygen.store.reuse import take_whole
from proxygen.store.splits import RealData, Subset
from proxygen.tables import table
from proxygen.training.classifier import set_up_classifier
from proxygen.training.loop import run_training

_FEATURES = "features"
_FEATURE_STEPS = 600
_MIN_IMAGES = 8


@dataclass(frozen=True)
class Assessed:
    norm: str
    conditional_wasserstein: float
    arc: float
    copy_rate: float
    fid: float | None
    measures: dict[str, dict[str, Any]]  # each with its value, interval, count and floor
    scored_on: str | None = None  # the real images on which --model was measured

    def __str__(self) -> str:
        rows = measure_rows(self.measures)
        header = [f"measure ({self.norm})", "value", "95%", "real against real", "images"]
        notes = [f"{title}: {reading}" for title, *_, reading in rows]
        if self.fid is not None:
            notes.append(f"FID: {self.fid:.4g}. It is biased upwards at under 50,000 images.")
        if self.scored_on:
            notes.append(f"The model is scored on {self.scored_on}.")
        return "\n".join([table(header, [row[:-1] for row in rows]), "", *notes])


@stage(Assess)
def assess(settings: Assess) -> Assessed:
    proxy, real = open_images(settings.proxy), open_real(settings.real)
    real.dataset.require_classes()
    if min(len(proxy), len(real.train) // 2) < _MIN_IMAGES:
        raise Refused(
            f"Assessing needs {_MIN_IMAGES} synthetic images and twice as many real ones."
        )
    backend = Backend(choose_device(settings.device))
    detector = CopyDetector(real, proxy, backend)
    reader = Reader([proxy], like=real.dataset) if proxy.classes else Reader([proxy])
    given = {
        key: load_onto(each, settings.device)
        for key, each in settings.pick("model", "features").items()
        if each
    }
    digests = {key: classifier_digest(each) for key, each in given.items()}
    align_classes(list(given.values()), [real.dataset])
    model = given.get("model")
    norm = settings.norm or (model.threat.norm if model and model.threat else "linf")
    scored = (
        images_to_score(model, settings.real, "validation", settings.trained_on) if model else None
    )

    folder = Folder.claim(
        settings.out,
        "assess",
        settings.fingerprint(
            proxy=proxy.digest,
            real=real.digest,
            norm=norm,
            neighbours=neighbours_digest(given.values()),
            **digests,
        ),
        plan=["measures"],
        children=DISCRIMINATORS if "features" in given else [_FEATURES, *DISCRIMINATORS],
    )
    take_whole(folder)
    if not folder.is_complete():
        backend.announce()
        start = time.monotonic()
        images = Subset.whole(reader).drawn(settings.count, key=settings.seed)
        result = _measure(settings, images, real, detector, given, scored, norm, backend)
        part = Part({SUMMARY: files.to_json(asdict(result))}, len(images.pixels))
        folder.publish(0, part, time.monotonic() - start)
    return Assessed(**json.loads(folder.read(folder.require_finished()[0], SUMMARY)))


def _measure(
    settings: Assess,
    proxy: Images,
    data: RealData,
    detector: CopyDetector,
    given: dict[str, Classifier],
    scored: Scored | None,
    norm: Norm,
    backend: Backend,
) -> Assessed:
    # Twice as many, since half of them stand in for the proxy in each floor.
    real = data.train.drawn(2 * settings.count, key=settings.seed)
    fid = (
        features.standard_fid(
            real.pixels,
            proxy.pixels,
            backend,
            settings.fid_weights and local_copy(settings.fid_weights),
        )
        if settings.fid
        else None
    )
    extractor = given.get("features") or _own_features(settings, data)
    real_features, _ = features.features_and_logits(extractor, real.pixels, backend)
    proxy_features, logits = features.features_and_logits(extractor, proxy.pixels, backend)
    if proxy.labels is None:
        log.warning(
            f"{settings.proxy} has no labels, so {extractor.name} gives each image a class."
        )
        proxy = Images(proxy.pixels, logits.argmax(axis=1))

    distance = conditional_wasserstein(real, proxy, norm)
    if distance is None:
        raise Refused("No class has images on both sides. Raise --count, in another --out.")
    measures = {"conditional_wasserstein": distance}
    options = settings.pick("out", "steps", "seed")
    measures["arc"] = arc(*_class_matched(real, proxy), norm, distance.value, backend, **options)
    measures |= features.compare(real_features, proxy_features, settings.seed)
    novelties = detector.novelty_against(proxy.pixels, [data.train, data.test])
    for key, novelty in zip(["copy_rate", "test_copy_rate"], novelties, strict=True):
        copied = int(np.sum(novelty < 1))
        measures[key] = Estimate.of_share(copied, len(proxy.pixels), detector.real_rate)
    if scored:
        measures |= decompose(given["model"], proxy, scored.images, data.dataset, norm, backend)
    details = {key: asdict(each) for key, each in measures.items()}
    return Assessed(
        norm,
        distance.value,
        measures["arc"].value,
        measures["copy_rate"].value,
        fid,
        details,
        scored.description if scored else None,
    )


def _own_features(settings: Assess, data: RealData) -> Classifier:
    out, shared = settings.out / _FEATURES, settings.pick("device")
    # Its seed is fixed, so that assessments against the same real data share their features.
    recipe = FitClassifier(
        data=settings.real, out=out, arch="small", steps=_FEATURE_STEPS, **shared
    )
    run_training(set_up_classifier(recipe, data))
    return load_classifier(out)


def _class_matched(real: Images, proxy: Images) -> tuple[Bytes, Bytes]:
    """Pairs of one class, so that a discriminator gains nothing from how common each class is."""
    pairs = [
        pair
        for label in np.unique(np.asarray(real.labels))
        for pair in zip(
            np.flatnonzero(real.labels == label),
            np.flatnonzero(proxy.labels == label),
            strict=False,
        )
    ]
    if len(pairs) < _MIN_IMAGES:
        raise Refused("Too few real and synthetic images share their classes to assess them.")
    reals, proxies = np.random.default_rng(0).permutation(pairs).T
    return real.pixels[reals], proxy.pixels[proxies]
