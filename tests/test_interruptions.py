"""Real processes, killed and signalled."""

import json
import signal

import pytest
from soak import soak
from support import Command, outputs

import proxygen


@pytest.fixture(scope="module")
def commands(tmp_path_factory, generator, digits, labellers, proxy, robust):
    root = tmp_path_factory.mktemp("long")
    proxygen.sample(model=generator, count=1000, steps=1, shard_size=10, out=root / "samples")
    proxygen.label(images=root / "samples", classifier=labellers, out=root / "labels")
    return {
        "sample": [
            "sample",
            "--model",
            generator,
            "--count",
            600,
            "--steps",
            3,
            "--shard-size",
            20,
        ],
        "label": [
            "label",
            root / "samples",
            "--classifier",
            labellers[0],
            "--classifier",
            labellers[1],
        ],
        "filter": ["filter", root / "labels", "--min-confidence", 0.4],
        "train": [
            "train",
            "--real",
            digits,
            "--synthetic",
            proxy,
            "--steps",
            60,
            "--batch-size",
            16,
        ],
        "fit": [
            "fit",
            "generator",
            "--data",
            digits,
            "--steps",
            40,
            "--width",
            8,
            "--batch-size",
            8,
        ],
        "evaluate": [
            "evaluate",
            robust,
            "--data",
            digits,
            "--attack",
            "pgd",
            "--count",
            200,
            "--shard-size",
            10,
        ],
    }


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, commands):
    root = tmp_path_factory.mktemp("undisturbed")
    for name, arguments in commands.items():
        assert Command(root / "log", *arguments, "--out", root / name).wait() == 0
    return root


def saved_something(out):
    return lambda: any(out.glob("receipts/0*2.json")) or any(out.glob("checkpoints/0*.json"))


@pytest.mark.parametrize("name", ["sample", "label", "filter", "train", "fit", "evaluate"])
def test_sigkill_then_again_gives_the_undisturbed_result(name, commands, undisturbed, tmp_path):
    out = tmp_path / "out"
    arguments = [*commands[name], "--out", out, "--json"]
    assert (
        Command(tmp_path / "log", *arguments).signal_when(saved_something(out), signal.SIGKILL)
        == -9
    )
    assert not proxygen.status(dir=out).complete
    finished = {path: path.stat().st_mtime_ns for path in out.glob("receipts/0*.json")}

    again = Command(tmp_path / "log", *arguments)
    assert again.wait() == 0
    assert json.loads(again.out).get("first_step") != 0
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert outputs(out) == outputs(undisturbed / name)
    assert not list(out.rglob(".*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
@pytest.mark.parametrize("name", ["sample", "train"])
def test_a_signal_ends_with_75_and_no_traceback(name, number, commands, undisturbed, tmp_path):
    out = tmp_path / "out"
    command = Command(tmp_path / "log", *commands[name], "--out", out)
    assert command.signal_when(saved_something(out), number) == 75
    assert "Traceback" not in command.err and "again" in command.err
    if name == "train":
        assert f"train: {proxygen.status(dir=out).count}/60 steps" in command.err
    assert Command(tmp_path / "log", *commands[name], "--out", out).wait() == 0
    assert outputs(out) == outputs(undisturbed / name)


def test_workers_on_the_same_shards_leave_one_valid_pool(commands, undisturbed, tmp_path):
    workers = [
        Command(tmp_path / f"log{n}", *commands["sample"], "--out", tmp_path / "out")
        for n in range(3)
    ]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert outputs(tmp_path / "out") == outputs(undisturbed / "sample")


def test_a_second_trainer_is_refused(commands, tmp_path):
    arguments = [
        *commands["train"],
        "--steps",
        100_000,
        "--checkpoint-every",
        1,
        "--out",
        tmp_path / "out",
    ]
    first = Command(tmp_path / "log", *arguments)

    def second_is_refused():
        if not saved_something(tmp_path / "out")():
            return False
        second = Command(tmp_path / "second", *arguments)
        assert second.wait() == 2 and "Another process" in second.err
        return True

    assert first.signal_when(second_is_refused, signal.SIGTERM) == 75


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    assert len(+soak(tmp_path, kills=8, seed=0)) >= 4


@pytest.mark.parametrize("name", ["sample", "train"])
def test_a_write_that_fails_is_explained_and_resumes(name, commands, undisturbed, tmp_path):
    """A limit on file size fails a write part of the way through, as a full disk does."""
    arguments = [*commands[name], "--out", tmp_path / "out"]
    limited = Command(tmp_path / "log", *arguments, max_file_bytes=10_000)
    assert limited.wait() == 2 and "Traceback" not in limited.err
    assert f"{tmp_path}/out" in limited.err and "finished work is kept" in limited.err
    assert Command(tmp_path / "log", *arguments).wait() == 0
    assert outputs(tmp_path / "out") == outputs(undisturbed / name)
