"""The fast path on a real GPU, against the CPU."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import read_all, read_tables

import proxygen
from proxygen.noise import ImageNoise
from proxygen.settings.training import METHODS
from proxygen.training.step import Step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and --gpu")


def test_noise_is_the_same_on_both():
    cpu, gpu = (
        ImageNoise(3, torch.arange(99, device=each)).uniform(50) for each in ("cpu", "cuda")
    )
    assert torch.equal(cpu, gpu.cpu())


@pytest.mark.parametrize("compile", [False, True])
def test_half_precision_inference_agrees_with_the_cpu(compile, generator, labellers, tmp_path):
    for device in ("cpu", "cuda"):
        shared = {"device": device, "compile": compile and device == "cuda", "batch_size": 64}
        shared |= {"precision": "float32"} if device == "cpu" else {}
        proxygen.sample(model=generator, count=200, steps=5, out=tmp_path / device, **shared)
        proxygen.label(
            images=tmp_path / "cpu", classifier=labellers, out=tmp_path / f"{device}-l", **shared
        )
    assert (
        np.abs(read_all(tmp_path / "cpu")[0].astype(int) - read_all(tmp_path / "cuda")[0]).mean()
        < 1
    )
    cpu, gpu = (read_tables(tmp_path / f"{device}-l")["confidences"] for device in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu, cpu, atol=0.01)


@pytest.mark.parametrize("compile", [False, True])
def test_training_gives_a_robust_model(compile, digits, tmp_path):
    proxygen.train(
        real=digits, arch="wrn-10-2", eps="1/8", steps=300, compile=compile, out=tmp_path
    )
    on_gpu, on_cpu = (
        proxygen.evaluate(model=tmp_path, data=digits, attack="pgd", count=300, device=device)
        for device in ("cuda", "cpu")
    )
    assert on_gpu.robust_accuracy == pytest.approx(on_cpu.robust_accuracy, abs=0.01)
    assert on_gpu.robust_accuracy > 0.65


@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_waits_for_the_gpu(method, digits, labellers, tmp_path, monkeypatch):
    learn = Step.__call__

    def strictly(loop, batch):
        torch.cuda.set_sync_debug_mode("error" if loop.state.step > 3 else "default")
        try:
            learn(loop, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Step, "__call__", strictly)
    frozen = labellers if method == "ensemble" else []
    result = proxygen.train(
        real=digits, arch="wrn-10-1", method=method, frozen=frozen, steps=16, crop=1, out=tmp_path
    )
    assert np.isfinite(result.last["loss"])


@pytest.fixture
def replays(monkeypatch):
    """Counts the replays of CUDA graphs, under kernels that always give the same bits."""
    replay, found = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda it: found.append(replay(it)))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return found


@pytest.mark.parametrize(
    "changes",
    [
        {"attack_warmup": 0.5, "eps_warmup": 0.9},
        {"method": "trades", "optimizer": "muon", "lr": 0.003, "awp": 0.01},
        {"method": "liet", "steps": 65, "optimizer": "adamw", "lr": 0.001},
        {"method": "adaptive-eps", "option": {"warmup": 0.5}},
    ],
    ids=lambda changes: changes.get("method", "pgd"),
)
def test_replayed_steps_equal_plain_ones(changes, replays, digits, tmp_path):
    settings = {"real": digits, "arch": "wrn-10-1", "steps": 20, "attack_steps": 2, "crop": 1}
    settings |= {"validation_count": 8, "batch_size": 32, "cuda_graphs": True} | changes
    proxygen.train(**settings, out=tmp_path / "replayed")
    assert len(replays) == settings["steps"] - (2 if "awp" in changes else 4)
    proxygen.train(**settings | {"cuda_graphs": False}, out=tmp_path / "plain")
    weights = [load_file(tmp_path / each / "last.safetensors") for each in ("replayed", "plain")]
    torch.testing.assert_close(*weights)


def test_a_generator_resumes_under_replay_with_the_same_dropout(
    replays, digits, tmp_path, monkeypatch
):
    settings = {"data": digits, "steps": 16, "width": 8, "dropout": 0.5, "checkpoint_every": 7}
    settings["cuda_graphs"] = True
    proxygen.fit_generator(**settings, out=tmp_path / "straight")
    assert len(replays) == 14
    take = Step.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Step, "__call__", lambda step, it: take(step, it) if it.number < 9 else 1 / 0)
        proxygen.fit_generator(**settings, out=tmp_path / "resumed")
    assert proxygen.fit_generator(**settings, out=tmp_path / "resumed").first_step == 7
    file = "unet/diffusion_pytorch_model.safetensors"
    torch.testing.assert_close(*(load_file(tmp_path / it / file) for it in ("straight", "resumed")))


def test_a_users_method_is_asked_at_every_step(replays, digits, tmp_path):
    asked = []

    class Watched(proxygen.Method):
        name = "watched"

        def attack(self, learner, batch):
            asked.append(learner.step)
            return batch.images

    proxygen.train(real=digits, method="watched", steps=8, cuda_graphs=True, out=tmp_path)
    assert asked == list(range(8)) and not replays


def test_a_cpu_finishes_a_pool_that_a_gpu_fitted(generator, tmp_path):
    settings = {"model": generator, "sampler": "fitted", "count": 40, "shard_size": 20}
    proxygen.sample(**settings, device="cuda", out=tmp_path / "gpu")
    for device, worker in [("cuda", "0/2"), ("cpu", "1/2")]:
        proxygen.sample(**settings, device=device, worker=worker, out=tmp_path / "both")
    gpu, both = (read_all(tmp_path / name)[0].astype(int) for name in ("gpu", "both"))
    assert np.abs(gpu - both).mean() < 1


@pytest.mark.parametrize("attack", ["autoattack", "quick"])
def test_evaluation_agrees_with_the_cpu(attack, robust, digits):
    on_gpu, on_cpu = (
        proxygen.evaluate(model=robust, data=digits, count=50, attack=attack, device=each)
        for each in ("cuda", "cpu")
    )
    assert on_gpu.robust_accuracy == pytest.approx(on_cpu.robust_accuracy, abs=0.021)
