"""What several test files use."""

import gc
import hashlib
import multiprocessing
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import proxygen
from proxygen import cli
from proxygen.commands import COMMANDS

# Overrides that take the digits pipeline through every stage in seconds.
SMALL_DIGITS = ["generator.steps=20", "fit_classifier.steps=40", "labeller-b.arch=small-silu"]
SMALL_DIGITS += ["sample.count=200", "sample.steps=4", "proxy.min_confidence=0.2"]
SMALL_DIGITS += ["train.steps=10", "evaluate.count=50", "evaluate.attack=pgd"]

# Processes fork from a server that has torch loaded, so each starts in milliseconds.
_processes = multiprocessing.get_context("forkserver")
_stages = [f"proxygen.stages.{command.function_name}" for command in COMMANDS.values()]
_processes.set_forkserver_preload(
    [*_stages, "proxygen.pipeline.run", "torch._dynamo", "sklearn.datasets", "support", "pytest"]
)


def _main(arguments, log, environment, max_file_bytes, threads):
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes,) * 2)
    os.environ.update(environment)
    torch.set_num_threads(threads)
    gc.freeze()  # a collection would copy every page that this process shares with the server
    for descriptor, suffix in [(1, ".out"), (2, ".err")]:
        os.dup2(os.open(f"{log}{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = ["proxygen", *arguments]
    cli.main()


class Command:
    """The command line in a real process."""

    def __init__(self, log, *arguments, max_file_bytes=None, threads=1, **environment):
        self.log, environment = log, os.environ | environment
        self.process = _processes.Process(
            target=_main,
            args=(list(map(str, arguments)), log, environment, max_file_bytes, threads),
        )
        self.process.start()

    def wait(self):
        self.process.join(300)
        self.out, self.err = (Path(f"{self.log}{end}").read_text() for end in (".out", ".err"))
        return self.process.exitcode

    def signal_when(self, condition, number):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.process.is_alive(), (self.wait(), self.err)
            assert time.monotonic() < deadline
            time.sleep(0.001)
        os.kill(self.process.pid, number)
        return self.wait()


def save_generator(path, *, size=8, channels=1, scheduler=None, **unet):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    config = {
        "sample_size": size,
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": (8, 16),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    process = DDPMScheduler(
        **({"prediction_type": "v_prediction"} if scheduler is None else scheduler)
    )
    DDPMPipeline(UNet2DModel(**config | unet), process).save_pretrained(path)
    return path


def random_pixels(count, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)


def save_class_folders(root, names, per_class=12, shape=(8, 8)):
    """Classes that differ in brightness."""
    for number, name in enumerate(names):
        for index, noise in enumerate(random_pixels(per_class, *shape, seed=number)):
            save_image(root / name / f"{index}.png", noise // 8 + 220 * number // len(names))
    return root


def read_all(path):
    """A dataset's N×H×W×C pixels and its labels."""
    images, labels = zip(*proxygen.open_dataset(path), strict=True)
    return (torch.stack(images) * 255).round().byte().permute(0, 2, 3, 1).numpy(), list(labels)


def read_tables(folder):
    return pa.concat_tables(map(pq.read_table, sorted(folder.glob("*.parquet")))).to_pydict()


def outputs(folder):
    """The hash of every file that does not record times."""
    return {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.suffix in (".tar", ".parquet", ".safetensors", ".jsonl")
        or path.name == "_info.json"
    }


def everything(folder):
    """Every file's contents and time, to show that a command touched nothing."""
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
