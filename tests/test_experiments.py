"""`--reuse` and `--sweep`."""

import errno
import os
import shutil
import statistics
from pathlib import Path

import pytest
from support import SMALL_DIGITS, Command, everything, flip_byte, outputs

import proxygen
from proxygen.errors import Refused
from proxygen.evaluation.gain import Gain, gain_among
from proxygen.evaluation.sweep import _over_seeds
from proxygen.pipeline.document import run_arguments
from proxygen.pipeline.sweep import read_sweep
from proxygen.settings.pipelines import Run
from proxygen.store.folder import Folder

SMALL = [*SMALL_DIGITS, "generator.width=8", "sample.shard_size=100", "sample.sampler=fitted"]
SMALL += ["evaluate.attack_steps=3", "model.attack_steps=2"]
SOURCES = {"generator", "labeller-a", "labeller-b", "samples", "labels", "proxy"}


def run(out, *changes, **settings):
    return proxygen.run(pipeline="digits", set=[*SMALL, *changes], out=out, **settings)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    run(out := tmp_path_factory.mktemp("first"))
    return out


def taken(out, first):
    """The stages whose every shard and model is one of the first run's, and no copy of it."""
    theirs = {path.stat().st_ino for path in first.rglob("*")}
    stages = {
        each.name: [
            each / name
            for name in outputs(each)
            if "checkpoints" not in name and "_info" not in name
        ]
        for each in out.iterdir()
        if each.is_dir()
    }
    return {
        name
        for name, paths in stages.items()
        if paths and all(path.stat().st_ino in theirs for path in paths)
    }


def results(out):
    return {name: digest for name, digest in outputs(out).items() if "checkpoints" not in name}


@pytest.mark.parametrize(
    ("change", "unchanged"),
    [
        ("model.gamma=0.8", {*SOURCES, "baseline", "baseline-test"}),
        ("labeller-b.seed=5", {"generator", "labeller-a", "samples", "baseline", "baseline-test"}),
        ("samples.count=100", {*SOURCES, "baseline", "baseline-test"}),
        (
            "samples.count=300",
            {"generator", "labeller-a", "labeller-b", "baseline", "baseline-test"},
        ),
    ],
)
def test_a_run_that_reuses_equals_one_that_does_not(change, unchanged, first, tmp_path):
    before = everything(first)
    run(tmp_path / "reusing", change, reuse=first)
    assert taken(tmp_path / "reusing", first) == {"real", *unchanged}
    assert everything(first) == before
    run(tmp_path / "alone", change)
    assert results(tmp_path / "reusing") == results(tmp_path / "alone")


def test_it_outlives_the_other_run_and_repairs_what_was_damaged_there(first, tmp_path):
    other = shutil.copytree(first, tmp_path / "other")
    flip_byte(other / "proxy/000001.tar", 600)
    with pytest.raises(Refused, match="000001.tar is altered"):
        run(tmp_path / "out", reuse=other)
    proxygen.verify(dir=tmp_path / "out", repair=True)
    run(tmp_path / "out", reuse=other)
    shutil.rmtree(other)
    assert proxygen.verify(dir=tmp_path / "out").to_redo == 0
    assert results(tmp_path / "out") == results(first)


def test_on_another_disk_it_links_by_name(first, tmp_path, monkeypatch):
    def link(*arguments):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)
    run(tmp_path, reuse=first)
    assert (tmp_path / "samples/000000.tar").readlink() == first / "samples/000000.tar"
    with pytest.raises(Refused, match="does not exist"):
        run(tmp_path, reuse=tmp_path / "slip")


def stages(*sweep, pipeline="digits"):
    return list(read_sweep(Run(pipeline=pipeline, sweep=sweep, out="none")).steps)


def test_only_the_stages_that_differ_are_repeated():
    names = stages("model.synthetic_fraction=0.3,0.5,0.7", "model.seed=0,1,2")
    counts = {table: sum(name.partition("@")[0] == table for name in names) for table in stages()}
    assert counts == dict.fromkeys(stages(), 1) | {
        "model": 9,
        "model-test": 9,
        "baseline": 3,
        "baseline-test": 3,
    }
    assert {"model@synthetic_fraction=0.7,seed=2", "baseline-test@seed=1"} <= set(names)
    assert [name for name in stages("seed=1,2") if "@" not in name] == ["real"]
    assert "model@eps=1_16" in stages("model.eps=1/16,1/8")
    assert (
        sum(
            "model@" in name for name in stages('model.synthetic=[],["$proxy"],["$proxy", "$real"]')
        )
        == 3
    )


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        (["model.stepz=1,2"], "Did you mean 'steps'"),
        (["model.steps=1,x"], "whole number"),
        (["model.steps=1,1"], "twice"),
        (["model.steps=1,"], "empty value"),
        (
            [
                f"{key}.seed={','.join(map(str, range(11)))}"
                for key in ("model", "samples", "generator")
            ],
            "1,000 points",
        ),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_runs(sweep, words, tmp_path):
    with pytest.raises(Refused, match=words):
        proxygen.run(pipeline="digits", sweep=sweep, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_another_process_reads_the_same_sweep():
    settings = Run(
        pipeline="digits",
        sweep={"model.synthetic": [[], ["a,b"]], "model.flip": [True, False]},
        out="none",
    )
    typed = [
        each.removeprefix("--sweep=")
        for each in run_arguments(settings, "digits")
        if "--sweep" in each
    ]
    assert stages(*typed) == list(read_sweep(settings).steps)


def test_a_sweep_gives_each_values_mean_spread_and_gain(first, tmp_path):
    fractions, out = "model.synthetic_fraction=0.25,0.5", tmp_path / "out"
    run(out, sweep=[fractions], reuse=first)
    assert {*SOURCES, "model@synthetic_fraction=0.5", "baseline"} <= taken(out, first)
    ran = run(out, sweep=[fractions, "model.seed=0,1"])
    assert "model@synthetic_fraction=0.5,seed=0" in taken(out, first)

    assert [(*row.values.values(), row.stage, row.seeds) for row in ran.sweep] == [
        (fraction, stage, 2)
        for fraction in ("0.25", "0.5")
        for stage in ("baseline-test", "model-test")
    ]
    names = [
        [f"baseline-test@seed={seed}", f"model-test@synthetic_fraction=0.25,seed={seed}"]
        for seed in (0, 1)
    ]
    without, with_proxy = (
        [ran.stages[name].robust_accuracy for name in each] for each in zip(*names, strict=True)
    )
    row, gains = ran.sweep[1], [b - a for a, b in zip(without, with_proxy, strict=True)]
    assert len(set(with_proxy)) == 2
    assert (row.robust_accuracy, row.robust_spread) == pytest.approx(
        (statistics.mean(with_proxy), statistics.stdev(with_proxy))
    )
    assert (row.gain, row.gain_spread) == pytest.approx(
        (statistics.mean(gains), statistics.stdev(gains))
    )
    assert gain_among(Folder.open(out / name) for name in names[0]).value == pytest.approx(gains[0])
    assert row.cells()[-2] in str(ran) and row.cells()[-2] in Path(ran.report).read_text()
    assert ran.gain is None


def test_the_interval_has_the_seeds_part_and_the_images():
    gains = [Gain(each, (each - 0.03, each + 0.03), 100) for each in (0.04, 0.05, 0.06)]
    mean, spread, (low, high) = _over_seeds(gains)
    of_seeds = 4.303 * 0.01 / 3**0.5  # Student's t for two degrees of freedom
    assert (mean, spread, (high - low) / 2) == pytest.approx(
        (0.05, 0.01, (0.03**2 + of_seeds**2) ** 0.5), rel=1e-3
    )


def test_processes_share_a_swept_stage(first, tmp_path):
    run(out := tmp_path / "out", reuse=first)
    flags = [f"--set={each}" for each in SMALL if "sample.count" not in each]
    flags += ["--sweep=samples.count=200,300", "--processes=2", "--only=samples@count=300"]
    command = Command(tmp_path / "log", "run", "digits", *flags, "--out", out)
    assert command.wait() == 0, command.err
    assert proxygen.status(dir=out / "samples@count=300").count == 300


def test_an_assessment_is_taken_with_its_discriminators(proxy, digits, labellers, tmp_path):
    settings = f'proxy = "{proxy}"\nreal = "{digits}"\nfeatures = "{labellers[0]}"'
    (path := tmp_path / "p.toml").write_text(
        f'[check]\ncommand = "assess"\n{settings}\ncount = 20\nsteps = 1'
    )
    proxygen.run(pipeline=path, out=tmp_path / "a")
    proxygen.run(pipeline=path, reuse=tmp_path / "a", out=tmp_path / "b")
    assert taken(tmp_path / "b", tmp_path / "a") == {"check"}
    assert (tmp_path / "b/check/summary.json").samefile(tmp_path / "a/check/summary.json")
    assert proxygen.verify(dir=tmp_path / "b").to_redo == 0
