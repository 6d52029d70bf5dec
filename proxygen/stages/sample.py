"""`proxygen sample`"""

from dataclasses import dataclass, replace
from functools import partial

import torch

from proxygen.backend import Backend, Batcher
from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.generators.loading import load_generator
from proxygen.generators.samplers import SAMPLERS, choose_levels
from proxygen.generators.sampling import Sampling
from proxygen.progress import Progress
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
from proxygen.store.parts import Parts, Worker, fill, plan_spans, span, span_size
from proxygen.store.records import Images, Layout

# A UNet's memory for each pixel, against a ResNet-18's.
_UNET_COST = 4
# ddpm visits every level of the model.
_USUAL_STEPS = {"unipc": 20, "dpm++": 20, "ddim": 50}


@dataclass(frozen=True)
class Sampled:
    out: str
    count: int
    complete: bool  # false while other workers' shards are missing

    def __str__(self) -> str:
        return f"{self.out}: {self.count:,} images" + ("" if self.complete else " so far")


@stage(Sample)
def sample(settings: Sample) -> Sampled:
    worker = Worker.choose(settings.worker)
    generator = load_generator(settings.model)
    shape, sigmas = generator.shape, generator.sigmas
    steps = settings.steps or min(len(sigmas), _USUAL_STEPS.get(settings.sampler, len(sigmas)))
    if steps > len(sigmas):
        raise Refused(f"{settings.model} has {len(sigmas):,} noise levels. Lower --steps to that.")
    settings = replace(settings, steps=steps)
    levels = choose_levels(sigmas, steps, settings.spacing)
    shard_size = settings.shard_size or default_shard_size(shape)
    check_shard_size(shape, shard_size, settings.count)
    stride = Layout(shape, labelled=bool(generator.classes)).stride
    require_space(settings.out, settings.count * stride)
    backend = Backend.choose(
        settings,
        half=torch.float16,
        pixel_passes=settings.count * steps * shape.area // worker.count,
    )

    folder = Folder.claim(
        settings.out,
        "sample",
        settings.fingerprint(model=generator.digest()),
        plan=plan_spans(settings.count, shard_size, Folder.find(settings.out)),
        facts=dataset_facts(shape, generator.classes),
    )

    def shards(todo: list[int], progress: Progress) -> Parts:
        sampling = Sampling(generator, backend, SAMPLERS[settings.sampler], levels, settings.seed)
        largest = max(span_size(folder, index) for index in range(len(folder.plan)))
        batcher = Batcher(
            backend, settings.batch_size, pixels=shape.area, rows=largest, cost=_UNET_COST
        )
        for index in todo:
            numbers = span(folder, index)
            pixels = batcher.collect(sampling.draw, numbers, progress)
            yield partial(shard_part, index, numbers, Images(pixels, sampling.labels(numbers)))

    finished = fill(folder, worker, shards, partial(span_size, folder))
    write_indexes(folder, finished)
    count = sum(receipt.rows for receipt in finished)
    return Sampled(str(settings.out), count, len(finished) == len(folder.plan))
