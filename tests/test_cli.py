import contextlib
import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from support import SMALL_DIGITS, Command

import proxygen
from proxygen.commands import COMMANDS
from proxygen.errors import Refused
from proxygen.pipeline.document import shipped
from proxygen.pipeline.steps import read_pipeline
from proxygen.settings import parsing
from proxygen.settings.pipelines import Run


@pytest.mark.parametrize(
    ("text", "value"),
    [("6M", 6_000_000), ("50k", 50_000), ("1_000", 1000), ("1.5K", 1500), ("1e3", 1000)],
)
def test_counts(text, value):
    assert parsing.whole_number(text) == value


@pytest.mark.parametrize("text", ["1.5", "1.000", "1,000", "ten", "", "1e999999", True])
def test_unclear_counts(text):
    with pytest.raises(ValueError, match="whole number"):
        parsing.whole_number(text)


def test_each_command_is_a_python_function():
    for command in COMMANDS.values():
        assert getattr(proxygen, command.function_name) is command.load()


def test_help_and_status_do_not_load_torch(samples):
    for arguments in (["--help"], ["train", "--help"], ["status", samples]):
        command = [sys.executable, "-X", "importtime", "-m", "proxygen", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "typer" in result.stderr and " torch" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train --real digits --eps 8", "--eps 8/255"),
        ("train --real digits --eps 8/0", "--eps must be a number"),
        ("train --real nowhere", "nowhere does not exist"),
        ("train --real digits --arch resnet19", "--arch must be"),
        ("train --real digits --gamma 2", "--gamma must be at most 1"),
        ("train --real digits --device tpu", "--device must be"),
        ("train --real digits --method ensemble", "needs --frozen"),
        ("sample --model ./nowhere --count 1", "nowhere does not exist"),
        ("sample --model x --count 0", "--count must be at least 1"),
        ("sample --model x --count 1 --worker 2/2", "--worker must be I/N"),
        ("filter nowhere", "nowhere does not exist"),
        ("run nothing", "one of cifar10"),
        ("run digits --set model.stepz=1", "Did you mean 'steps'"),
        ("run digits --set modle.steps=1", "Did you mean 'model'"),
        ("run digits --set dta=x", "Did you mean 'data'"),
        ("run digits --set model.eps=8", "In [model] of digits"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, words, tmp_path):
    command = Command(tmp_path / "log", *arguments.split(), "--out", tmp_path / "out", "--json")
    assert command.wait() == 2
    assert words in command.err and "Traceback" not in command.err
    assert words in json.loads(command.out)["error"] and not (tmp_path / "out").exists()


def test_the_digits_pipeline(tmp_path):
    out = tmp_path / "my run #1"
    arguments = ["run", "digits", "--out", out, *(f"--set={each}" for each in SMALL_DIGITS)]
    first = Command(tmp_path / "log", *arguments, "--json")
    assert first.wait() == 0 and "\r" not in first.err
    result = json.loads(first.out)
    assert [row["trained_on"] for row in result["comparison"]] == ["real only", "real + proxy"]
    assert result["stages"]["model"]["steps"] == result["stages"]["baseline"]["steps"] == 10
    assert {"generator", "samples", "labels", "proxy", "model", "baseline"} < {
        p.name for p in out.iterdir()
    }
    assert proxygen.status(dir=out).complete and proxygen.verify(dir=out).to_redo == 0

    again = Command(tmp_path / "log", *arguments)
    assert again.wait() == 0 and "real + proxy" in again.out and "steps," not in again.out


def test_a_terminal_gets_a_bar_with_rate_and_time_left(generator, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    arguments = [
        "sample",
        "--model",
        generator,
        "--count",
        "3k",
        "--steps",
        "10",
        "--out",
        tmp_path,
    ]
    process = subprocess.Popen([sys.executable, "-m", "proxygen", *arguments], stderr=terminal)
    os.close(terminal)
    written = b""
    with contextlib.suppress(OSError):  # which is how a terminal ends
        while True:
            written += os.read(screen, 2**16)
    assert process.wait() == 0
    shown = written.decode()
    assert "%|" in shown and "images/s" in shown and "<00:0" in shown


def read(pipeline, *overrides, **settings):
    return {
        name: step.settings
        for name, step in read_pipeline(
            Run(pipeline=pipeline, out="o", set=overrides, **settings)
        ).items()
    }


@pytest.mark.parametrize("name", shipped())
def test_shipped_pipelines_compare_like_with_like(name):
    needed = {"folder": ["data=x"], "semi-supervised": ["data=x", "unlabelled=y"]}.get(name, [])
    stages = read(name, *needed, "model.steps=7", seed=3)
    model, baseline = vars(stages["model"]), vars(stages["baseline"])
    assert {key for key in model if model[key] != baseline[key]} == {"synthetic", "out"}
    assert (baseline["steps"], baseline["seed"], baseline["synthetic"]) == (7, 3, ())


@pytest.mark.parametrize("name", sorted(shipped().keys() - {"digits"}))
def test_shipped_pipelines_run_scaled_down(name, generator, samples, tmp_path):
    overrides = ["data=digits", "fit_classifier.arch=small", "fit_classifier.steps=30"]
    overrides += ["train.arch=small", "train.steps=2", "evaluate.attack=fgsm", "evaluate.count=20"]
    overrides += ["proxy.min_confidence=0"]
    if name == "semi-supervised":
        overrides += [f"unlabelled={samples}"]
    else:
        overrides += ["generator.steps=2", "samples.count=100"]
        overrides += ["generator.width=8" if name == "mnist" else f"generator.init={generator}"]
    result = proxygen.run(pipeline=name, set=overrides, out=tmp_path)
    assert [row["trained_on"] for row in result.comparison] == ["real only", "real + proxy"]
    assert (
        result.stages["proxy"].count
        and "changes robust accuracy" in Path(result.report).read_text()
    )


def test_cifar10_is_the_papers_job():
    stages = read("cifar10")
    assert (stages["samples"].count, stages["model"].arch) == (6_000_000, "resnet18")
    assert (stages["model"].synthetic_fraction, stages["model"].eps) == (0.5, 8 / 255)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_toml_as_windows_saves_it(encoding, tmp_path):
    text = (
        "[t]\r\ncommand = 'train'\r\nreal = 'données'\r\nbatch-size = '1k'\r\noption.beta = 5\r\n"
    )
    (tmp_path / "p.toml").write_bytes(text.encode(encoding))
    (settings,) = read(tmp_path / "p.toml", "t.option.beta=4", 't.synthetic=["a", "b"]').values()
    assert (settings.real, settings.batch_size, settings.synthetic) == ("données", 1000, ("a", "b"))
    assert settings.option == {"beta": "4"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "[a]\ncommand = 'import'\nsource = 'x'\nsise = 8",
            "Unknown key 'sise'. Did you mean 'size'",
        ),
        ("sed = 1\n[a]\ncommand = 'import'\nsource = 'x'", "Unknown key 'sed'"),
        ("[a]\ncommand = 'imprt'", "Did you mean 'import'"),
        ("[a]\ncommand = 'import'", "'source' is missing"),
        ("[a]\ncommand = 'import'\nsource = '$b'", "--set b=VALUE"),
        ("['../a']\ncommand = 'import'\nsource = 'x'", "letters, digits"),
        ("[a]\neps = 8/255", "line 2"),
    ],
)
def test_a_faulty_pipeline_is_refused(text, words, tmp_path):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(Refused, match=words):
        read(tmp_path / "p.toml")
