"""What is timed, at sizes that suit the device, and how the results must agree."""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from diffusers import DPMSolverMultistepScheduler

import proxygen
from benchmarks import baselines, edm, inputs
from benchmarks.harness import Case, both_interfaces, command_line, in_python
from proxygen.classifiers.trained import new_classifier
from proxygen.commands import COMMANDS
from proxygen.generators.loading import load_generator
from proxygen.generators.samplers import choose_levels
from proxygen.ranks import Ranks
from proxygen.sources.loader import open_images
from proxygen.store.classes import Classes
from proxygen.store.reader import Reader
from proxygen.store.records import Shape
from proxygen.store.splits import Subset
from proxygen.training.batches import Augmentation, Batches, Mixture

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
STEPS = 12 if GPU else 5


def peers(job, *arguments):
    return {name: partial(job, *arguments, DEVICE, name == "tuned") for name in ("stock", "tuned")}


def pixels_in(folder, count=64):
    stream = iter(baselines.read_shards(folder, empty_check=False).decode("rgb8").to_tuple("png"))
    return np.stack([image for (image,), _ in zip(stream, range(count), strict=False)]).astype(int)


def all_close(values, **tolerance):
    first, *others = values
    for other in others:
        np.testing.assert_allclose(other, first, **tolerance)


def ours(command, **settings):
    """These jobs stand for long ones, which are compiled by default."""
    job = partial(in_python, command, settings | {"compile": True})
    if not (GPU and "cuda_graphs" in COMMANDS[command].settings.names()):
        return {"proxygen": job}
    replayed = partial(in_python, command, settings | {"compile": True, "cuda_graphs": True})
    return {"proxygen": job, "proxygen, CUDA graphs": replayed}


def _dpm_solver(timesteps):
    scheduler = DPMSolverMultistepScheduler(prediction_type="v_prediction")
    scheduler.set_timesteps(timesteps=timesteps)
    return scheduler


def sample(root, title="`sample`, CIFAR-10 UNet", batches=8, batch=16, flops=12.1e9, **unet):
    """Network evaluations a second, with one sampler for all."""
    model = inputs.random_generator(root / "model", **unet)
    generator, batch = load_generator(str(model)), batch * (32 if GPU else 1)
    count = (batches + 2 * GPU) * batch
    noise = inputs.saved_noise(root, generator.shape, count)
    timesteps = [level.timestep for level in choose_levels(generator.sigmas, STEPS, "quadratic")]

    contenders = peers(baselines.sample, model, noise, partial(_dpm_solver, timesteps), batch)
    contenders |= ours("sample", model=model, count=count, sampler="dpm++", steps=STEPS)
    return Case(title, count * STEPS, "evaluations", contenders, _alike, flops, steady=True)


def sample_edm(root, steps=5, batches=8, batch=8):
    """With one step, SiD."""
    name = "edm-cifar10.pkl" if steps > 1 else "network-snapshot-1.2-0.pkl"
    model, batch = (
        edm.write_snapshot(root / name, edm.EDMPrecond(**edm.CIFAR)),
        batch * (64 if GPU else 1),
    )
    count = batches * batch
    noise = inputs.saved_noise(root, (3, 32, 32), count)
    contenders = peers(baselines.sample_edm, noise, steps, batch)
    sampler = {"sampler": "dpm++", "steps": steps} if steps > 1 else {}
    contenders |= ours("sample", model=model, count=count, **sampler)
    title = f"`sample`, CIFAR-10 {'EDM' if steps > 1 else 'SiD'}"
    return Case(title, count * steps, "evaluations", contenders, _alike, 42e9, steady=True)


def sample_plugin(root, steps=20 if GPU else 4, batch=32 if GPU else 1):
    file, count = inputs.latent_plugin(root, steps), 8 * batch
    noise = inputs.saved_noise(root, (3, 64, 64), count)
    contenders = peers(baselines.sample_plugin, file, noise, batch)
    contenders |= ours("sample", model=f"{file}:Latent", count=count, batch_size=batch)
    title = f"`sample`, a plug-in latent model at 256 pixels, {steps} steps"
    return Case(title, count, "images", contenders, partial(_alike, spread=1), steady=True)


def _alike(folders, spread=10):
    first, *others = map(pixels_in, folders.values())
    assert first.std() > spread and all(np.abs(other - first).mean() < 1 for other in others)


def last_loss(folder):
    if (folder / "loss").exists():
        return float((folder / "loss").read_text())
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["loss"]


def train(
    root,
    arch="resnet18",
    batch=256 if GPU else 32,
    steps=100 if GPU else 14,
    classes=10,
    attack_steps=10,
):
    shards = inputs.random_shards(root, 50_000 if GPU else 5_000, classes)
    build = partial(new_classifier, arch, Shape(3, 32, 32), Classes(classes), None)
    settings = {"arch": arch, "batch_size": batch, "steps": steps, "optimizer": "sgd", "lr": 0.01}
    # A real run's twenty validations and checkpoints are a small share of it; here, one of each.
    settings |= {"validation_count": 1, "validate_every": steps, "checkpoint_every": steps}
    if attack_steps:
        mine = ours("train", real=shards, **settings)
    else:
        mine = ours("fit classifier", data=shards, **settings)
    title = f"`{'train`, PGD-10' if attack_steps else 'fit classifier`'}, {arch}, batch {batch:,}"
    return Case(
        title + (f", {classes} classes" if classes != 10 else ""),
        batch * steps,
        "images",
        peers(baselines.train, build, root / "arrays/part0.npz", batch, steps, attack_steps) | mine,
        # Labels are random and the draws differ, so this finds only a gross fault. The tests
        # compare each method's gradient exactly.
        lambda folders: all_close(map(last_loss, folders.values()), rtol=0.35),
        (2 * attack_steps + 3) * 1.11e9 if arch == "resnet18" else 0,
        steady=True,
    )


def own_network(root, arch, function, steps, compile):
    """The built-in network stands where the tuned baseline does."""
    batch, shards = 256 if GPU else 32, inputs.random_shards(root, 5_000)
    settings = {"real": shards, "batch_size": batch, "steps": steps * (20 if GPU else 1)}
    settings |= {"optimizer": "sgd", "lr": 0.01, "compile": compile, "validation_count": 1}
    settings |= dict.fromkeys(["validate_every", "checkpoint_every"], settings["steps"])
    networks = {"tuned": arch, "proxygen": f"{Path(__file__).with_name('networks.py')}:{function}"}
    return Case(
        f"`train`, a user's {arch}, {'compiled' if compile else 'uncompiled'}",
        batch * settings["steps"],
        "images",
        {
            name: partial(in_python, "train", settings | {"arch": it})
            for name, it in networks.items()
        },
        lambda folders: all_close(map(last_loss, folders.values()), rtol=0.35),
        steady=True,
    )


def fit_generator(root, batch=128 if GPU else 16, steps=50 if GPU else 14):
    model, shards = inputs.random_generator(root / "model"), inputs.random_shards(root, 5_000)
    mine = ours(
        "fit generator",
        data=shards,
        init=model,
        batch_size=batch,
        steps=steps,
        lr=1e-6,
        checkpoint_every=steps,
    )
    contenders = (
        peers(baselines.fit_generator, model, root / "arrays/part0.npz", batch, steps) | mine
    )

    def check(folders):
        all_close(map(last_loss, folders.values()), rtol=0.6)

    return Case(
        f"`fit generator`, CIFAR-10 DDPM, batch {batch}",
        batch * steps,
        "images",
        contenders,
        check,
        3 * 12.1e9,
        steady=True,
    )


def label(root, count=60_000 if GPU else 4_096, from_timm=False):
    shards = inputs.random_shards(root / "pool", count, classes=0)
    if from_timm:
        timm.models.save_for_hf(
            timm.create_model("resnet18", num_classes=10), root / "timm", safe_serialization=True
        )
        models, title = [f"local-dir:{root}/timm"], "`label`, timm's resnet18 at 224 pixels"
    else:
        real, models = inputs.random_shards(root / "real", 100), [root / "a", root / "b"]
        for seed, model in enumerate(models):
            proxygen.fit_classifier(
                data=real, arch="resnet18", steps=1, batch_size=8, seed=seed, out=model
            )
        title = "`label`, two ResNet-18s"

    def confidences(folder):
        if (folder / "confidences.npy").exists():
            return np.load(folder / "confidences.npy")
        return np.concatenate(
            [
                pq.read_table(each)["confidences"].to_pylist()
                for each in sorted(folder.glob("*.parquet"))
            ]
        )

    loaders = [partial(proxygen.load_classifier, model) for model in models]
    batch = (2000 if GPU else 32) // (2 if from_timm else 1)
    contenders = peers(baselines.label, loaders, shards, root / "pool/arrays/part0.npz", batch)
    contenders |= ours("label", images=shards, classifier=models)
    return Case(
        title,
        count,
        "images",
        contenders,
        lambda folders: all_close(map(confidences, folders.values()), atol=0.01),
        steady=True,
    )


def _same_images(folders):
    all_close(map(pixels_in, folders.values()))


def filter_(root, count=100_000):
    shards = inputs.random_shards(root, count, classes=0)
    proxygen.label(images=shards, classifier=inputs.linear_labeller(root), out=root / "labels")
    table = pq.read_table(sorted((root / "labels").glob("*.parquet")))
    np.savez(
        root / "scores.npz", table["predictions"].to_pylist(), table["confidences"].to_pylist()
    )
    contenders = {"stock": partial(baselines.filter_shards, shards, root / "scores.npz")}
    return Case(
        "`filter`",
        count,
        "images",
        contenders | both_interfaces("filter", labels=root / "labels"),
        _same_images,
    )


def import_(root, count=50_000):
    arrays = inputs.random_arrays(root / "arrays", count) / "part0.npz"
    contenders = {"stock": partial(baselines.import_arrays, arrays)} | both_interfaces(
        "import", source=arrays
    )
    return Case("`import` of .npz", count, "images", contenders, _same_images)


def _export(interface, shards, out):
    if interface == "command":
        return command_line("export", {"dir": shards}, out / "data.npz")
    proxygen.export(dir=shards, out=out / "data.npz")
    return None


def export(root, count=50_000):
    shards = inputs.random_shards(root, count)
    contenders = {"stock": partial(baselines.export_arrays, shards)}
    contenders |= {
        f"proxygen, {each}": partial(_export, each, shards) for each in ("Python", "command")
    }

    def check(folders):
        all_close(np.load(each / "data.npz")["image"][::100] for each in folders.values())

    return Case("`export` to .npz", count, "images", contenders, check)


def _our_batches(shards, count, cold, out):
    """Includes hashing every shard, as each training run does at its start."""
    for path in shards.glob("*.tar") if cold else []:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    batches = Batches(
        Subset.whole(Reader([open_images(str(shards))])), None, Mixture(256), Augmentation(), 0
    )
    batches.check_all(Ranks())
    (out / "sum").write_text(
        str(
            sum(
                baselines.checksum(batches.load(n, Ranks()).images.pixels)
                for n in range(count // 256)
            )
        )
    )


def batches(root, count=51_200):
    shards = inputs.random_shards(root, count)
    contenders = {"stock": partial(baselines.shuffled_batches, shards, count)}
    contenders |= {
        name: partial(_our_batches, shards, count, "cold" in name)
        for name in ("proxygen", "proxygen, cold cache")
    }

    def check(folders):
        assert len({(each / "sum").read_text() for each in folders.values()}) == 1

    return Case("Shuffled batches of 256", count, "images", contenders, check)


_SMALL_UNET = {"block_out_channels": (64, 128, 128, 128)}
SUITES = {
    "networks": {"sample": sample, "train": train, "label": label},
    "own": {
        "own-resnet18": partial(
            own_network, arch="resnet18", function="ResNet18", steps=8, compile=True
        ),
        "own-small": partial(own_network, arch="small", function="Small", steps=100, compile=True),
        "own-small-uncompiled": partial(
            own_network, arch="small", function="Small", steps=100, compile=False
        ),
    },
    "data": {"filter": filter_, "import": import_, "export": export, "batches": batches},
    "wide": {
        "sample-64": partial(
            sample,
            title="`sample`, 64×64",
            batches=16,
            batch=8,
            flops=0,
            sample_size=64,
            **_SMALL_UNET,
        ),
        "sample-grey": partial(
            sample,
            title="`sample`, one channel",
            batches=14,
            flops=0,
            in_channels=1,
            out_channels=1,
            **_SMALL_UNET,
        ),
        "sample-edm": sample_edm,
        "sample-sid": partial(sample_edm, steps=1, batches=20),
        "sample-plugin": sample_plugin,
        "train-wrn": partial(
            train, arch="wrn-28-10", batch=256 if GPU else 16, steps=100 if GPU else 8, classes=100
        ),
        "train-32": partial(
            train, arch="resnet18" if GPU else "small", batch=32, steps=400 if GPU else 200
        ),
        "train-1024": partial(
            train, arch="resnet18" if GPU else "small", batch=1024, steps=100 if GPU else 8
        ),
        "label-timm": partial(label, count=20_000 if GPU else 1_600, from_timm=True),
        "fit-classifier": partial(train, attack_steps=0, batch=64, steps=1000 if GPU else 62),
        "fit-classifier-256": partial(train, attack_steps=0, batch=256, steps=300 if GPU else 11),
        "fit-generator": fit_generator,
    },
}
