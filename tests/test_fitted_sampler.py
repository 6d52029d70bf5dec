import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from scipy import fft
from support import SMALL_DIGITS, outputs, read_all, save_generator

import proxygen
from proxygen.errors import Refused
from proxygen.generators import fitted
from proxygen.generators.ddpm import DDPM
from proxygen.generators.samplers import choose_levels, unipc
from proxygen.generators.sampling import Sampling
from proxygen.store.folder import Folder

SIGMAS = DDPM(torch.nn.Module(), DDPMScheduler()).sigmas
CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 5, 12)])
def test_the_spectrum_is_scipys_cosine_transform(shape):
    images, spectrum = torch.randn(2, *shape), fitted.Spectrum(shape, CPU)
    expected = fft.dctn(images.numpy(), axes=(1, 2, 3), norm="ortho").reshape(2, -1)
    np.testing.assert_allclose(spectrum.of(images), expected, atol=1e-5)
    torch.testing.assert_close(spectrum.images(spectrum.of(images)), images)


def test_the_bands_that_pools_record_weights_for_never_change():
    spectrum = fitted.Spectrum((3, 4, 4), CPU)
    grey = [[0, 1, 2, 3], [1, 1, 2, 3], [2, 2, 2, 3], [3, 3, 3, 3]]
    assert spectrum.bands.view(3, 4, 4).tolist() == (np.add.outer([0, 4, 4], grey)).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_it_follows_a_gaussians_exact_flow_better_than_unipc_on_new_noise(seed):
    """The spreads fall smoothly with frequency, as those of photographs do."""
    torch.manual_seed(seed)
    mean, fall = torch.rand(2) * torch.tensor([0.4, 0.5]) + torch.tensor([-0.2, 0.8])
    spectrum = fitted.Spectrum((3, 16, 16), CPU)
    _, row, column = np.indices((3, 16, 16))
    spread = torch.tensor(3 / (1 + np.hypot(row, column))).float().flatten() ** fall

    def denoise(x, level):
        return mean + spectrum.images(
            spectrum.of(x - mean) * spread**2 / (spread**2 + level.sigma**2)
        )

    def error(sampler, levels):
        top, noise = SIGMAS[-1], torch.randn(50, 3, 16, 16)
        carried = spread / (spread**2 + top**2).sqrt()
        exact = mean + spectrum.images(spectrum.of(noise * (1 + top**2) ** 0.5 - mean) * carried)
        found = sampler(denoise, noise * (1 + levels[0].sigma ** 2) ** 0.5, levels, None)
        return (found - exact).norm() / exact.norm()

    sampler = fitted.fit(denoise, torch.randn(32, 3, 16, 16), SIGMAS, 5)
    assert len(sampler.levels) == 5
    mine = error(sampler, sampler.levels)
    assert mine < min(0.01, error(unipc, choose_levels(SIGMAS, 20, "quadratic")))


def test_it_beats_unipc_at_equal_cost_on_a_trained_model(digits, tmp_path):
    model = tmp_path / "model"
    proxygen.fit_generator(
        data=digits, width=16, batch_size=32, steps=200, conditional=True, out=model
    )

    def pixels(sampler, steps):
        out = tmp_path / f"{sampler}{steps}"
        proxygen.sample(model=model, count=50, sampler=sampler, steps=steps, out=out)
        return read_all(out)[0] / 255

    converged, mine, plain = pixels("dpm++", 150), pixels("fitted", 6), pixels("unipc", 6)
    assert np.linalg.norm(mine - converged) < 0.7 * np.linalg.norm(plain - converged)
    assert mine.std() == pytest.approx(converged.std(), rel=0.02)


def test_a_pool_is_fitted_once_for_all_workers_and_extensions(generator, tmp_path, monkeypatch):
    settings = {"model": generator, "sampler": "fitted", "steps": 3, "shard_size": 10}
    proxygen.sample(**settings, count=40, out=tmp_path / "straight")
    proxygen.sample(**settings, count=20, worker="1/2", out=tmp_path / "pool")
    monkeypatch.delattr(Sampling, "fit")
    assert proxygen.sample(model=generator, count=40, shard_size=10, out=tmp_path / "pool").complete
    assert outputs(tmp_path / "pool") == outputs(tmp_path / "straight")


def test_of_two_workers_fits_the_first_recorded_is_used(generator, tmp_path, monkeypatch):
    settings = {"model": generator, "sampler": "fitted", "steps": 3, "shard_size": 5, "count": 10}
    proxygen.sample(**settings, out=tmp_path / "straight")
    fit = Sampling.fit

    def overtaken(*arguments):
        monkeypatch.undo()
        proxygen.sample(**settings, worker="0/2", out=tmp_path / "pool")
        sampler = fit(*arguments)
        sampler.weights[-1] *= 0.5  # as another device's arithmetic might differ, but more
        return sampler

    monkeypatch.setattr(Sampling, "fit", overtaken)
    assert proxygen.sample(**settings, worker="1/2", out=tmp_path / "pool").complete
    assert outputs(tmp_path / "pool") == outputs(tmp_path / "straight")


@pytest.mark.parametrize(
    ("settings", "sampler", "steps"),
    [
        ({"count": 999}, "unipc", 20),
        ({"count": 1000}, "fitted", 12),
        ({"count": 1000, "steps": 4}, "fitted", 4),
        ({"count": 1000, "steps": 50}, "unipc", 50),
        ({"count": 1000, "spacing": "karras"}, "unipc", 20),
    ],
)
def test_it_is_the_default_where_it_pays(settings, sampler, steps, generator, tmp_path):
    proxygen.sample(model=generator, **settings, shard_size=1, worker="0/1000", out=tmp_path)
    fingerprint = Folder.open(tmp_path).fingerprint
    assert (fingerprint["sampler"], fingerprint["steps"]) == (sampler, steps)


def test_a_pilot_starts_the_pool_with_the_full_jobs_sampler(tmp_path):
    overrides = [*SMALL_DIGITS, "sample.count=5k"]
    proxygen.run(pipeline="digits", set=overrides, pilot=True, pilot_count=40, out=tmp_path)
    assert Folder.open(tmp_path / "samples").fingerprint["sampler"] == "fitted"


@pytest.mark.parametrize("steps", [1, 7, 8])
def test_a_model_with_few_levels(steps, tmp_path):
    model = save_generator(tmp_path / "model", scheduler={"num_train_timesteps": 8})
    for sampler, count in [("fitted", steps), ("unipc", 8)]:
        proxygen.sample(model=model, count=5, sampler=sampler, steps=count, out=tmp_path / sampler)
    mine, teachers = (read_all(tmp_path / each)[0].astype(int) for each in ("fitted", "unipc"))
    assert np.abs(mine - teachers).mean() < (20 if steps == 1 else 1)


def test_settings_that_it_would_ignore_are_refused(generator, samples, tmp_path):
    for settings, words in [({"spacing": "linear"}, "own levels"), ({"steps": 50}, "Use unipc")]:
        with pytest.raises(Refused, match=words):
            proxygen.sample(model=generator, count=1, sampler="fitted", out=tmp_path, **settings)
    with pytest.raises(Refused, match='sampler: "unipc" there, "fitted" now'):
        proxygen.sample(model=generator, count=1, sampler="fitted", out=samples)
