"""The fast path on a real GPU, against the CPU."""

import numpy as np
import pytest
import torch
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
        torch.cuda.set_sync_debug_mode("error" if loop.state.step > 1 else "default")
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
