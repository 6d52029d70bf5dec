"""A model and its baseline, side by side on a CPU."""

import logging
import signal

import pytest
import torch
from support import Command, outputs

import proxygen
from proxygen.errors import STOPPED, Refused
from proxygen.pipeline.pairs import pairs_among
from proxygen.pipeline.sweep import read_sweep
from proxygen.settings.pipelines import Run

BOTH = [("model", "baseline"), ("model-test", "baseline-test")]
TWINS = """
[a]
command = "train"
real = "$data"
steps = 60
attack_steps = 2
checkpoint_every = 5
validation_count = 8

[b]
like = "a"
seed = 1

[a-test]
command = "evaluate"
model = "$a"
data = "$data"
attack = "pgd"
count = 20

[b-test]
like = "a-test"
model = "$b"
"""


class OnlyHere(proxygen.Method):
    name = "only-here"

    def attack(self, learner, batch):
        return batch.images


def paired(**settings):
    run = Run(**{"pipeline": "digits", "out": "nowhere"} | settings)
    return [(a.name, b.name) for a, b in pairs_among(read_sweep(run).steps, run)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, BOTH),
        ({"set": ["train.steps=5", "evaluate.count=5"]}, BOTH),
        ({"set": ["baseline-test.count=5"]}, BOTH[:1]),
        ({"set": ["baseline.steps=5"]}, []),
        ({"set": ["model.method=only-here"]}, []),
        ({"set": {"model.init": torch.nn.Flatten()}}, []),
        ({"device": "cuda:0"}, []),
        ({"processes": 1}, []),
    ],
)
def test_only_equal_work_that_another_process_can_do_is_paired(settings, expected, four_threads):
    assert paired(**settings) == expected


def test_one_thread_is_not_shared():
    assert paired() == []


@pytest.fixture(scope="module")
def twins(digits, tmp_path_factory):
    (file := tmp_path_factory.mktemp("twins") / "p.toml").write_text(f"data = '{digits}'{TWINS}")
    return file


def results(out):
    return {name: digest for name, digest in outputs(out).items() if "checkpoints" not in name}


@pytest.mark.slow
def test_a_stopped_and_a_killed_pair_end_as_one_thread_would(twins, tmp_path):
    out = tmp_path / "run"

    def start():
        return Command(tmp_path / "log", "run", twins, "--out", out, threads=2)

    def checkpoints():
        return set(out.glob("[ab]/checkpoints/*"))

    for number, status in [(signal.SIGTERM, STOPPED), (signal.SIGKILL, -signal.SIGKILL)]:
        before = checkpoints()
        assert start().signal_when(lambda before=before: checkpoints() - before, number) == status
    assert not list(out.glob("*/model.safetensors"))

    last = start()
    assert last.wait() == 0
    assert "b-test: Running on the CPU (1 thread)" in last.err and "one at a time" not in last.err
    proxygen.run(pipeline=twins, out=tmp_path / "alone")
    assert len(list(out.glob("*/model.safetensors"))) == 2
    assert results(out) == results(tmp_path / "alone")


def test_a_refusal_in_a_pair_reaches_the_caller(twins, four_threads, tmp_path, caplog):
    caplog.set_level(logging.INFO, "proxygen")
    with pytest.raises(Refused, match="--arch must be"):
        proxygen.run(pipeline=twins, set=["a.arch=resnet19"], out=tmp_path)
    assert "side by side" in caplog.text
