"""`proxygen sample`"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from proxygen.backend import Backend
from proxygen.batching import Batcher
from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.generators.fitted import FittedSampler, image_count
from proxygen.generators.generator import Diffusion, Generator, Level
from proxygen.generators.loading import load_generator
from proxygen.generators.samplers import SAMPLERS, Sampler, choose_levels, one_step
from proxygen.generators.sampling import Sampling
from proxygen.progress import Progress, log
from proxygen.settings.inference import Sample
from proxygen.store.dataset import (
    check_shard_size,
    dataset_facts,
    default_shard_size,
    shard_part,
    write_indexes,
)
from proxygen.store.files import require_space
from proxygen.store.folder import Folder
from proxygen.store.ledger import Ledger
from proxygen.store.parts import Parts, Worker, fill, plan_spans, span, span_size
from proxygen.store.receipts import Receipt
from proxygen.store.records import Images, Layout
from proxygen.store.reuse import twins

# ddpm visits every level of the model.
_USUAL_STEPS = {"fitted": 12, "unipc": 20, "dpm++": 20, "ddim": 50}


@dataclass(frozen=True)
class Sampled:
    out: str
    count: int
    complete: bool  # false while other workers' shards are missing

    def __str__(self) -> str:
        return f"{self.out}: {self.count:,} images" + ("" if self.complete else " so far")


@stage(Sample)
def sample(settings: Sample) -> Sampled:
    # The model, and the shards that are wanted of it.
    worker = Worker.choose(settings.worker)
    generator = load_generator(settings.model, settings.device, settings.classes)
    settings, shape = with_sampling_defaults(settings, generator), generator.shape
    assert settings.steps
    fingerprint = settings.fingerprint(model=generator.digest(), config=generator.config_digest())
    if started := Folder.find(settings.out):
        started.refuse_other_settings("sample", fingerprint)
    shard_size = settings.shard_size or default_shard_size(shape)
    check_shard_size(shape, shard_size, settings.count)
    stride = Layout(shape, labelled=bool(generator.classes)).stride
    require_space(settings.out, settings.count * stride)
    twin = started or next(iter(twins("sample", fingerprint)), None)
    plan = plan_spans(settings.count, shard_size, started)
    ledger = Ledger.of(Folder.find(Path(settings.model)))
    if started and started.has_finished(plan):
        ledger.write(started)
        return _finish(started, started.finished_parts())

    # Where it runs, and in what batches.
    activations = generator.activations()
    backend = sampling_backend(settings, generator, activations * settings.count / worker.count)
    backend.announce()
    sampling = Sampling(generator, backend)
    batches = partial(Batcher, backend, settings.batch_size, activations=activations)
    batcher = batches(rows=max(map(span_size, plan)))

    # Workers that start together each fit a sampler, and all go on with the first one recorded.
    identity = started.identity if started else Folder.identity_of("sample", fingerprint)
    ledger = replace(ledger, drawn_from=(identity,))
    facts, lasting = dataset_facts(shape, generator.classes) | ledger.facts(started), []
    if settings.sampler == "fitted":
        lasting = ["sampler"]
        # However small its shards, the fit has images enough for full batches.
        size = batches(rows=image_count(shape)).size
        facts["sampler"] = (
            twin.facts["sampler"] if twin else sampling.fit(settings.steps, size).to_json()
        )
    folder = Folder.claim(
        settings.out, "sample", fingerprint, plan=plan, facts=facts, lasting=lasting
    )
    ledger.write(folder)
    draw = partial(sampling.draw, *_sampler(settings, generator, folder, backend), settings.seed)

    def shards(todo: list[int], progress: Progress) -> Parts:
        for index in todo:
            numbers = span(plan[index])
            pixels = batcher.collect(draw, numbers, progress)
            yield partial(shard_part, index, numbers, Images(pixels, sampling.labels(numbers)))

    return _finish(folder, fill(folder, worker, shards, list(map(span_size, plan))))


def sampling_backend(settings: Sample, generator: Generator, activations: float) -> Backend:
    """`activations` are those of one evaluation of all this worker's images."""
    assert settings.steps
    total = activations * settings.steps * generator.passes
    backend = Backend.choose(settings, half=generator.half, activations=total)
    if settings.precision or backend.dtype == torch.float32 or generator.runs_in(backend.dtype):
        return backend
    log.info(f"{settings.model} fails in half precision, so it runs in float32.")
    return replace(backend, dtype=torch.float32)


def _finish(folder: Folder, finished: list[Receipt]) -> Sampled:
    write_indexes(folder, finished)
    count = sum(receipt.rows for receipt in finished)
    return Sampled(str(folder.path), count, len(finished) == len(folder.plan))


def _sampler(
    settings: Sample, generator: Generator, folder: Folder, backend: Backend
) -> tuple[Sampler, list[Level]]:
    if settings.sampler is None:
        assert generator.one_step_sigma
        return one_step, [Level(0, generator.one_step_sigma)]
    if settings.sampler == "fitted":
        fitted = FittedSampler.from_json(folder.facts["sampler"], generator.shape, backend.device)
        return fitted, fitted.levels
    assert isinstance(generator, Diffusion) and settings.steps and settings.spacing
    levels = choose_levels(generator.sigmas, settings.steps, settings.spacing)
    return SAMPLERS[settings.sampler], levels


def with_sampling_defaults(settings: Sample, generator: Generator) -> Sample:
    """A generator that makes its images in one step has no sampler."""
    if settings.classes and settings.classes != (generator.classes and generator.classes.count):
        raise Refused(f"{settings.model} states its own classes. Leave out --classes.")
    if generator.distilled or (generator.one_step_sigma and settings.steps == 1):
        if settings.sampler or settings.spacing or settings.steps not in (None, 1):
            log.warning(f"{settings.model} takes one step, so --sampler and --steps do nothing.")
        return replace(settings, sampler=None, steps=1, spacing=None)

    assert isinstance(generator, Diffusion)
    settings, levels = settings.with_sampler(), len(generator.sigmas)
    assert settings.sampler
    settings = settings.with_defaults(
        steps=min(levels, _USUAL_STEPS.get(settings.sampler, levels)),
        spacing=None if settings.sampler == "fitted" else generator.spacing,
    )
    assert settings.steps
    if settings.steps > levels:
        raise Refused(f"{settings.model} has {levels:,} noise levels. Lower --steps to that.")
    return settings
