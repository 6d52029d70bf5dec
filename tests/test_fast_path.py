"""Half precision, compilation and fixed buffers: the path that long jobs take on every device."""

import logging
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import outputs, read_all, read_tables, save_generator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import proxygen
from benchmarks.fast_path import eager_operations
from proxygen import backend
from proxygen.attacks.pgd import input_gradient, wrong_class_odds
from proxygen.backend import Backend
from proxygen.batching import count_activations
from proxygen.classifiers.trained import new_classifier
from proxygen.evaluation.runner import Evaluation
from proxygen.generators.layers import Float32GroupNorm
from proxygen.settings.common import Accelerated
from proxygen.settings.inference import Evaluate
from proxygen.settings.training import METHODS
from proxygen.store.checkpoints import Checkpoints
from proxygen.store.classes import Classes
from proxygen.store.records import Shape
from proxygen.training.cores import Cores
from proxygen.training.step import Step

SHORT = {"steps": 4, "batch_size": 8, "attack_steps": 2, "validation_count": 4, "crop": 1}
# The host steps in within each of their batches.
STEERED = {"free", "curriculum", "ensemble", "dropout-schedule"}


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_cpu_takes_half_precision_if_it_has_it_and_compiles_long_jobs(has_bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr(backend, "_can_compile", lambda device: True)
    each = new_classifier("resnet18", Shape(3, 32, 32), Classes(10), None).activations((3, 32, 32))

    def choose(passes, **settings):
        return Backend.choose(
            Accelerated(**settings), half=torch.float16, activations=passes * each
        )

    short = Backend(torch.device("cpu"), torch.bfloat16 if has_bfloat16 else torch.float32)
    assert choose(10_000) == short and choose(1_000_000) == replace(short, compiled=True)
    assert choose(1_000_000, precision="float32", compile=False) == Backend(short.device)


def test_activations_are_counted_in_any_code_and_views_are_not():
    weight = torch.zeros(500, 4)
    images = torch.zeros(3, 1, 2, 2)
    assert count_activations(lambda x: (x.flatten(1) @ weight.T).relu(), images) == 1000


def test_every_job_says_where_it_runs(digits, generator, samples, labellers, tmp_path, caplog):
    tested = {"model": labellers[0], "data": digits, "count": 2}
    jobs = {
        "sample": {"model": generator, "count": 1, "steps": 1, "precision": "bfloat16"},
        "label": {"images": samples, "classifier": labellers, "precision": "bfloat16"},
        "train": SHORT | {"real": digits, "precision": "bfloat16"},
        "fit_generator": {"data": digits, "steps": 1, "width": 8, "precision": "float32"},
        "evaluate": tested | {"attack": "fgsm", "eps": 0.1},
        "certify": tested | {"sigma": 0.1, "draws": 5},
    }
    caplog.set_level(logging.INFO, "proxygen")
    for name, settings in jobs.items():
        caplog.clear()
        getattr(proxygen, name)(**settings, out=tmp_path / name)
        assert f"the CPU (1 thread) in {settings.get('precision', 'float32')}, unc" in caplog.text


def test_without_a_compiler_a_job_says_so_and_goes_on(generator, samples, tmp_path):
    arguments = ["--model", generator, "--count", "250", "--steps", "3", "--shard-size", "100"]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "proxygen",
            "sample",
            *arguments,
            "--compile",
            "--out",
            tmp_path / "o",
        ],
        env=os.environ | {"CXX": "/nowhere/g++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert "goes on uncompiled" in result.stderr
    assert outputs(tmp_path / "o") == outputs(samples)


def test_code_that_fails_in_half_precision_runs_in_float32(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    (tmp_path / "model.py").write_text("""
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        return torch.from_numpy(super().forward(x.flatten(1)).numpy())

def load():
    return Model(64, 3)
""")
    model = f"{tmp_path}/model.py:load"
    assert proxygen.label(images=samples, classifier=model, out=tmp_path / "out").count == 250


def test_half_precision_inference_agrees_with_float32(generator, samples, labellers, tmp_path):
    found = []
    for precision in ("float32", "bfloat16"):
        pool, labels = tmp_path / precision, tmp_path / f"{precision}-labels"
        proxygen.sample(model=generator, count=40, steps=8, precision=precision, out=pool)
        proxygen.label(images=samples, classifier=labellers, precision=precision, out=labels)
        found.append((read_all(pool)[0].astype(int), np.array(read_tables(labels)["confidences"])))
    assert 0 < np.abs(found[0][0] - found[1][0]).mean() < 1
    assert 0 < np.abs(found[0][1] - found[1][1]).max() < 0.03


@pytest.mark.slow
def test_compiled_inference_agrees_and_keeps_two_like_networks_apart(samples, labellers, tmp_path):
    model = save_generator(tmp_path / "model", attention_head_dim=None, num_class_embeds=3)
    found = []
    for compiled in (False, True):
        pool, labels = tmp_path / str(compiled), tmp_path / f"{compiled}-labels"
        shared = {"compile": compiled, "precision": "float32", "batch_size": 16}
        proxygen.sample(model=model, count=20, steps=3, out=pool, **shared)
        proxygen.label(images=samples, classifier=labellers, out=labels, **shared)
        found.append((read_all(pool)[0].astype(int), np.array(read_tables(labels)["confidences"])))
    assert np.abs(found[0][0] - found[1][0]).max() <= 1
    np.testing.assert_allclose(found[1][1], found[0][1], atol=1e-4)
    assert np.abs(np.diff(found[1][1])).mean() > 0.01


def test_a_compiled_step_agrees_and_leaves_few_operations_eager(digits, tmp_path):
    """Every layer adds hundreds of operations to an eager step, and none to a compiled one."""
    settings = SHORT | {"real": digits, "arch": "wrn-10-1", "attack_steps": 10}
    settings |= {"precision": "float32", "flip": True, "lr": 0.01}
    plain, compiled = (
        eager_operations(**settings, compile=each, out=tmp_path / str(each))
        for each in (False, True)
    )
    assert compiled.total() < 40 and plain.total() > 1000
    weights = [load_file(tmp_path / each / "last.safetensors") for each in ("False", "True")]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=1e-3)


@pytest.fixture
def traced(monkeypatch):
    """Compile with no code generation, and fail on a graph break or on a late recompilation."""
    torch._dynamo.reset()
    take, compile = Step.__call__, torch.compile

    def strictly(step, loaded):
        with torch._dynamo.config.patch(error_on_recompile=step.state.step >= 2):
            take(step, loaded)

    def whole(function):
        return compile(function, fullgraph=True, dynamic=False, backend="aot_eager")

    monkeypatch.setattr(backend, "_compiled", whole)
    monkeypatch.setattr(Step, "__call__", strictly)
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize(
    "changes",
    [
        *({"method": name} for name in ("pgd", "trades", "mart", "fgsm", "fast", "smoothing")),
        *({"method": name} for name in ("adaptive-eps", "inner-interval", "atda", "yopo")),
        {"method": "nfgsm", "awp": 0.01},
        {"method": "liet"},
        {"method": "hardest", "attack_steps": 3, "eps_warmup": 0.5},
        {"attack_steps": 4, "attack_warmup": 1, "eps_warmup": 0},
        {"method": "free", "option": {"replays": 2}},
        {"arch": "wrn-10-1", "attack_mode": "train", "norm": "l2"},
    ],
    ids=lambda changes: changes.get("method", "train mode"),
)
def test_steps_compile_whole_and_once(changes, traced, digits, tmp_path):
    settings = SHORT | {"real": digits, "eps_warmup": 0.9, "optimizer": "sgd", "lr": 0.01} | changes
    plain, compiled = (
        proxygen.train(**settings, precision="float32", compile=each, out=tmp_path / str(each))
        for each in (False, True)
    )
    assert compiled.last["loss"] == pytest.approx(plain.last["loss"], rel=1e-3)


def test_a_generators_step_compiles_whole_and_once(traced, digits, tmp_path):
    settings = {"data": digits, "steps": 4, "width": 8, "batch_size": 4, "conditional": True}
    plain, compiled = (
        proxygen.fit_generator(**settings, dropout=0, compile=each, out=tmp_path / str(each))
        for each in (False, True)
    )
    assert compiled.last["loss"] == pytest.approx(plain.last["loss"], rel=0.01)


@pytest.mark.parametrize("affine", [False, True])
def test_the_compiled_group_norm_is_torchs(affine, traced):
    norm = Float32GroupNorm(3, 12, affine=affine)
    for weight in norm.parameters():
        weight.data.normal_()
    x = 10 * torch.randn(4, 12, 1, 1) + torch.randn(4, 12, 5, 7) + 20
    x, towards = x.to(memory_format=torch.channels_last).requires_grad_(), torch.randn_like(x)
    mine, torchs = (
        (y := each(x), torch.autograd.grad(y, [x, *norm.parameters()], towards))
        for each in (backend._compiled(norm), norm)
    )
    torch.testing.assert_close(mine, torchs, atol=2e-4, rtol=1e-3)


def test_a_long_evaluation_compiles_its_search_once(traced, robust, digits, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(backend, "_can_compile", lambda device: True)
    settings = Evaluate(model=robust, data=digits, attack="quick")
    graphs = torch._dynamo.utils.counters["stats"]
    before, plain = graphs["unique_graphs"], Evaluation(settings).half_network
    monkeypatch.setitem(backend._ACTIVATIONS_WORTH_COMPILING, "cpu", 1e9)
    compiled = Evaluation(settings).half_network
    for count in (7, 8, 1, 2, 30):
        images, odds = torch.rand(count, 1, 8, 8), wrong_class_odds(torch.arange(count) % 10)
        torch.testing.assert_close(*(input_gradient(it, images, odds) for it in (compiled, plain)))
    assert graphs["unique_graphs"] == before + 1


class Recording(TorchDispatchMode):
    """What a CUDA graph would fix: each operation, its numbers, and the addresses of its inputs."""

    def __init__(self):
        super().__init__()
        self.operations, self._made, self._alive = [], {}, []

    def _describe(self, value):
        if isinstance(value, torch.Generator):
            return "a generator"
        if not isinstance(value, torch.Tensor):
            return repr(value)
        address = value.untyped_storage().data_ptr()
        return self._made.get(address, address), value.storage_offset(), value.shape

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, inputs = function(*args, **kwargs or {}), tree_leaves([args, kwargs])
        if function.namespace == "aten":
            self.operations.append((function, *map(self._describe, inputs)))
        given = {each.untyped_storage().data_ptr() for each in inputs if torch.is_tensor(each)}
        for each in filter(torch.is_tensor, tree_leaves(result)):
            if (address := each.untyped_storage().data_ptr()) not in given:
                self._made[address] = f"result {len(self.operations)}"
        self._alive += [inputs, result]  # so that no address is used twice
        return result


@pytest.mark.parametrize("name", [*METHODS, "generator"])
def test_steps_of_one_variant_are_the_same_work_on_the_device(
    name, digits, labellers, tmp_path, monkeypatch
):
    work, variants = Step.on_device, {}

    def recorded(step):
        variant, first = step.job.variant(), step.state.step == 0
        with Recording() as recording:
            work(step)
        if not first:  # which makes the optimiser's state
            variants.setdefault(variant, []).append(recording)

    monkeypatch.setattr(Step, "on_device", recorded)
    if name == "generator":
        proxygen.fit_generator(data=digits, steps=4, width=8, batch_size=4, out=tmp_path)
    else:
        settings = SHORT | {"method": name, "steps": 6, "attack_warmup": 1, "eps_warmup": 0.9}
        settings |= {"ensemble": {"frozen": labellers}, "free": {"steps": 9}}.get(name, {})
        proxygen.train(**settings, real=digits, arch="wrn-10-1", out=tmp_path)
    if name in STEERED:
        assert list(variants) == [None]
        return
    assert None not in variants and max(map(len, variants.values())) == 3
    for first, *later in ([it.operations for it in each] for each in variants.values()):
        assert len(first) > 100 and all("_local_scalar_dense" not in str(it[0]) for it in first)
        for operations in later:
            for mine, theirs in zip(operations, first, strict=True):
                assert mine == theirs


def test_training_goes_on_while_a_checkpoint_is_written(digits, tmp_path, monkeypatch):
    settings = SHORT | {"real": digits, "checkpoint_every": 2}
    proxygen.train(**settings | {"checkpoint_every": 4}, out=tmp_path / "straight")
    save, take, moved_on = Checkpoints.save, Step.__call__, threading.Event()

    def save_late(checkpoints, *arguments):
        assert moved_on.wait(60)
        save(checkpoints, *arguments)

    def crash_later(step, loaded):
        take(step, loaded)
        if step.state.step == 3:
            moved_on.set()
            raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Checkpoints, "save", save_late)
        patch.setattr(Step, "__call__", crash_later)
        proxygen.train(**settings, out=tmp_path / "run")
    assert proxygen.train(**settings, out=tmp_path / "run").first_step == 2
    assert outputs(tmp_path / "run") == outputs(tmp_path / "straight")


@pytest.mark.parametrize(("chosen", "expected"), [({}, 2000), ({"OMP_WAIT_POLICY": "passive"}, 0)])
def test_idle_threads_soon_sleep(chosen, expected):
    environment = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"}
    shown = subprocess.check_output(
        [sys.executable, "-c", "import proxygen, torch"],
        env=environment | chosen | {"OMP_DISPLAY_ENV": "verbose"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{expected}'" in shown


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_trainings_threads_share_no_core_and_are_freed_after_it():
    def confined():
        each = [os.sched_getaffinity(int(task.name)) for task in Path("/proc/self/task").iterdir()]
        return [cores for cores in each if cores != allowed]

    allowed = os.sched_getaffinity(0)
    torch.set_num_threads(2)
    try:
        with Cores(Backend(torch.device("cpu"), torch.bfloat16)) as cores:
            with cores.for_step(compiles=False):
                first, second = confined()
            assert not first & second and os.sched_getaffinity(0) == allowed
    finally:
        torch.set_num_threads(1)
    assert not confined()
