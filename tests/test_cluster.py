"""Many processes: ranks that train together, whole runs on several, and jobs for a cluster."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import SMALL_DIGITS, Command, outputs

import proxygen
from proxygen.errors import Fault, Refused, Stopped
from proxygen.pipeline.processes import process_count, run_in_processes
from proxygen.pipeline.steps import read_pipeline
from proxygen.ranks import Ranks
from proxygen.settings.pipelines import Run
from proxygen.settings.training import METHODS
from proxygen.store.folder import Folder


def start_ranks(count, log, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    return [
        Command(f"{log}{rank}", *arguments, **shared, RANK=str(rank), WORLD_SIZE=str(count))
        for rank in range(count)
    ]


def assert_same_weights(first, second):
    torch.testing.assert_close(
        *(load_file(each / "last.safetensors") for each in (first, second)), atol=5e-6, rtol=0
    )


@pytest.fixture
def training(digits, proxy):
    """Plain SGD on a network with no BatchNorm, so that equal weights mean equal gradients."""
    flags = "--batch-size 14 --gamma 0.3 --optimizer sgd --lr 0.1 --crop 1 --attack-steps 2"
    flags += " --precision float32"  # half precision rounds each rank's sums differently
    return [
        "train",
        "--real",
        digits,
        "--synthetic",
        proxy,
        "--validation-count",
        9,
        *flags.split(),
    ]


# The last leaves one rank with no image to learn from.
@pytest.mark.parametrize("method", [*METHODS, "hardest --option among=14"])
def test_two_ranks_take_the_steps_of_one(method, training, labellers, tmp_path):
    arguments = [*training, "--method", *method.split(), "--validate-every", 1]
    arguments += ["--steps", 9 if method == "free" else 3]
    arguments += ["--frozen", labellers[0]] if method == "ensemble" else []
    alone = Command(tmp_path / "log", *arguments, "--out", tmp_path / "one")
    ranks = start_ranks(2, tmp_path / "log", *arguments, "--out", tmp_path / "two")
    assert [each.wait() for each in [alone, *ranks]] == [0, 0, 0], ranks[0].err
    assert_same_weights(tmp_path / "one", tmp_path / "two")
    one, two = (
        json.loads((tmp_path / n / "metrics.jsonl").read_text().splitlines()[-1])
        for n in ("one", "two")
    )
    assert one.pop("lost_classes", []) == two.pop("lost_classes", [])
    assert one == pytest.approx(two, rel=1e-4)


def test_a_signal_to_one_rank_stops_all_and_another_world_size_resumes(training, tmp_path):
    arguments = [*training, "--method", "natural", "--steps", 120, "--lr", 0.01, "--json"]
    arguments += ["--arch", "small-silu"]  # over many steps, rounding would flip some ReLU
    assert Command(tmp_path / "log", *arguments, "--out", tmp_path / "one").wait() == 0
    ranks = start_ranks(3, tmp_path / "log", *arguments, "--out", tmp_path / "many")
    assert (
        ranks[2].signal_when(lambda: any(tmp_path.glob("many/checkpoints/0*.json")), signal.SIGTERM)
        == 75
    )
    assert [rank.wait() for rank in ranks] == [75, 75, 75]
    saved = proxygen.status(dir=tmp_path / "many").count
    again = Command(tmp_path / "log", *arguments, "--out", tmp_path / "many")
    assert again.wait() == 0 and 0 < json.loads(again.out)["first_step"] == saved < 120
    assert_same_weights(tmp_path / "one", tmp_path / "many")


def test_a_dead_rank_ends_the_others(training, tmp_path):
    ranks = start_ranks(
        2,
        tmp_path / "log",
        *training,
        "--steps",
        10_000,
        "--checkpoint-every",
        5,
        "--out",
        tmp_path / "out",
    )
    ranks[1].signal_when(lambda: any(tmp_path.glob("out/checkpoints/0*.json")), signal.SIGKILL)
    assert ranks[0].wait() == 75
    assert "Lost contact with another rank" in ranks[0].err and "Traceback" not in ranks[0].err


@pytest.mark.slow
def test_torchrun_trains_and_shares_shards(digits, generator, samples, tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "proxygen",
    ]
    fit = f"fit classifier --data {digits} --arch wrn-10-1 --steps 3 --json --out {tmp_path}/model"
    sample = (
        f"sample --model {generator} --count 250 --steps 3 --shard-size 100 --out {tmp_path}/pool"
    )
    printed = subprocess.run([*launcher, *fit.split()], check=True, capture_output=True).stdout
    assert json.loads(printed)["steps"] == 3
    subprocess.run([*launcher, *sample.split()], check=True)
    assert outputs(tmp_path / "pool") == outputs(samples)


@pytest.fixture
def short_pipeline(tmp_path, generator, labellers):
    path = tmp_path / "short.toml"
    path.write_text(f"""
        [samples]
        command = "sample"
        model = "{generator}"
        count = 100
        steps = 3
        shard_size = 20
        [labels]
        command = "label"
        images = "$samples"
        classifier = ["{labellers[0]}", "{labellers[1]}"]
        [proxy]
        command = "filter"
        labels = "$labels"
        min_confidence = 0.5
    """)
    return path


@pytest.mark.slow
def test_a_run_on_several_processes_gives_the_same_shards(short_pipeline, tmp_path):
    for count in (1, 2):
        proxygen.run(pipeline=short_pipeline, processes=count, out=tmp_path / str(count))
    assert outputs(tmp_path / "2") == outputs(tmp_path / "1")


def test_a_pipeline_samples_until_enough_are_kept(short_pipeline, tmp_path):
    for _ in range(2):
        result = proxygen.run(pipeline=short_pipeline, set=["proxy.kept=150"], out=tmp_path / "out")
        assert (
            150 <= result.stages["proxy"].count < 200
            and result.stages["proxy"].dropped["disagreement"]
        )
    with pytest.raises(Refused, match="Raise per_class"):
        proxygen.run(
            pipeline=short_pipeline,
            set=["proxy.kept=11", "proxy.per_class=1"],
            out=tmp_path / "never",
        )


def test_a_pilot_projects_the_full_job_and_is_reused(tmp_path):
    settings = {"pipeline": "digits", "set": [*SMALL_DIGITS, "sample.count=600"], "out": tmp_path}
    projection = proxygen.run(**settings, pilot=True, pilot_count=200)
    assert not (tmp_path / "model").exists() and (tmp_path / "pilot.png").exists()
    assert projection.stages["model"].hours > 0 and "Keep rate" in str(projection)
    assert "Not finished: model" in (tmp_path / proxygen.report(dir=tmp_path).path).read_text()
    piloted = {
        path: path.stat().st_mtime_ns
        for path in [*tmp_path.rglob("*.tar"), *tmp_path.rglob("*.safetensors")]
    }

    result = proxygen.run(**settings)
    assert piloted == {path: path.stat().st_mtime_ns for path in piloted}
    assert projection.keep_rate == pytest.approx(result.stages["proxy"].count / 600, abs=0.1)
    written = sum(path.stat().st_size for path in tmp_path.glob("*/*.tar"))
    assert projection.disk_bytes == pytest.approx(written, rel=0.15)


def test_a_job_too_large_for_the_disk_is_refused_at_its_start(generator, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(Refused, match="needs 10.2 GB more, and its disk has 1 GB"):
        proxygen.sample(model=generator, count="10M", out=tmp_path / "pool")
    with pytest.raises(Refused, match="GB more"):
        proxygen.run(pipeline="digits", set=["samples.count=10M"], out=tmp_path / "run")
    assert not (tmp_path / "pool").exists() and not (tmp_path / "run/generator").exists()


AWKWARD = 'it\'s a "run" $(touch gone) `id` %j; #1'


def test_slurm_scripts_keep_names_as_text_and_pass_on_the_status(short_pipeline, tmp_path):
    overrides = ["samples.resources.workers=2", "resources.hours=1.5", "samples.device=cpu"]
    result = proxygen.submit(
        pipeline=short_pipeline, set=overrides, to="slurm", dry_run=True, out=tmp_path / AWKWARD
    )
    sample, label, filter_, _ = result.files
    options = {
        name: (tmp_path / path).read_text()
        for name, path in [("sample", sample), ("label", label), ("filter", filter_)]
    }
    assert all(f"#SBATCH --{each}\n" in options["sample"] for each in ("array=0-1", "time=90"))
    assert "#SBATCH --gpus-per-node=1\n" in options["label"]
    assert "array=" not in options["filter"] and "gpus" not in options["filter"]

    array = {"SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_COUNT": "2"}
    subprocess.run(["bash", sample], env=os.environ | array, cwd=tmp_path, check=True)
    assert [path.name for path in sorted((tmp_path / AWKWARD / "samples").glob("*.tar"))] == [
        "000001.tar",
        "000003.tar",
    ]
    assert subprocess.run(["bash", filter_], cwd=tmp_path).returncode == 2
    assert not (tmp_path / "gone").exists()
    with pytest.raises(Refused, match="partition"):
        proxygen.submit(
            pipeline="digits",
            set=["resources.partition=a\nrm"],
            to="slurm",
            dry_run=True,
            out=tmp_path / "x",
        )


def test_a_filter_job_tops_up_as_a_whole_run_does(short_pipeline, tmp_path, monkeypatch):
    settings = {"pipeline": short_pipeline, "set": ["proxy.kept=150"]}
    proxygen.run(**settings, out=tmp_path / "whole")

    def run_jobs():
        for name in ("samples", "labels", "proxy"):
            proxygen.run(**settings, only=name, out=tmp_path / "jobs")

    def stop_while_topping_up(folder, index, *rest, publish=Folder.publish):
        if index == 6:
            raise Stopped
        publish(folder, index, *rest)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Folder, "publish", stop_while_topping_up)
        run_jobs()
    shutil.copytree(tmp_path / "jobs", tmp_path / "requeued")
    proxygen.run(**settings, only="proxy", out=tmp_path / "requeued")
    run_jobs()  # as after a second `submit`
    for name in ("requeued", "jobs"):
        assert outputs(tmp_path / name) == outputs(tmp_path / "whole")


def test_a_pilot_times_a_warm_process_and_reports_no_accuracy(short_pipeline, tmp_path, caplog):
    training = (
        '[model]\ncommand = "train"\nreal = "digits"\nsynthetic = ["$proxy"]\nattack_steps = 1'
    )
    short_pipeline.write_text(short_pipeline.read_text() + training)
    with (
        caplog.at_level("INFO", "proxygen"),
        mock.patch("proxygen.pipeline.run.run_in_processes") as split,
    ):
        proxygen.run(pipeline=short_pipeline, pilot=True, processes=2, out=tmp_path / "out")
    assert not split.called
    assert "steps of model" in caplog.text and "robust" not in caplog.text


@pytest.mark.parametrize(
    ("trouble", "error"),
    [
        ("os.abort()", Fault),
        ("sys.exit(1)", Fault),
        ("sys.exit(74)", Fault),
        ("sys.exit(2)", Refused),
        ("sys.exit(75)", Stopped),
    ],
)
def test_the_rank_that_failed_decides_how_a_stage_ends(trouble, error, tmp_path, monkeypatch):
    (tmp_path / "proxygen.py").write_text(
        f"import os, signal, sys, time\n"
        f"signal.signal(signal.SIGTERM, lambda *_: os._exit(75))\n"
        f"if os.environ['RANK'] == '0': os.mkdir('ready'); time.sleep(60)\n"
        f"while not os.path.exists('ready'): time.sleep(0.01)\n"
        f"{trouble}"
    )
    monkeypatch.chdir(tmp_path)  # where `python -m` looks first
    with pytest.raises(error):
        run_in_processes([], 2, in_array=False)


@pytest.mark.parametrize("index", ["JOB_COMPLETION_INDEX", "SLURM_PROCID"])
def test_each_node_starts_its_own_ranks(index, tmp_path, monkeypatch):
    (tmp_path / "proxygen.py").write_text(
        "import os\nos.mkdir('{RANK} {LOCAL_RANK} {WORLD_SIZE} {MASTER_ADDR}'.format(**os.environ))"
    )
    monkeypatch.chdir(tmp_path)
    for name, value in {"PROXYGEN_NODES": "3", index: "1", "MASTER_ADDR": "localhost"}.items():
        monkeypatch.setenv(name, value)
    step = read_pipeline(Run(pipeline="digits", out=tmp_path))["model"]
    run_in_processes([], process_count(step, 2), in_array=True)
    assert {path.name for path in tmp_path.glob("* *")} == {"2 0 6 localhost", "3 1 6 localhost"}


def train_in_a_group_for_gpus(rank, store, settings):
    torch.set_num_threads(1)
    # Like NCCL's, this group refuses tensors on the CPU.
    torch.distributed.init_process_group("cuda:gloo", f"file://{store}", rank=rank, world_size=2)
    proxygen.train(**settings)


def test_ranks_train_in_a_callers_group_that_is_for_gpus_alone(digits, tmp_path):
    settings = {"real": digits, "method": "natural", "steps": 2, "out": tmp_path / "model"}
    torch.multiprocessing.start_processes(
        train_in_a_group_for_gpus, (tmp_path / "store", settings), 2, start_method="forkserver"
    )
    assert proxygen.status(dir=tmp_path / "model").count == 2


def test_an_exchange_that_fails_with_all_ranks_alive_is_a_fault(monkeypatch):
    timeout = RuntimeError("Timed out waiting 1800000ms for recv operation to complete")
    monkeypatch.setattr(torch.distributed, "all_reduce", mock.Mock(side_effect=timeout))
    with pytest.raises(Fault, match="Timed out"):
        Ranks(0, 2).any_of(True)


def test_ranks_that_cannot_meet_are_retried_and_told_of_the_interface(training, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        arguments = [*training, "--out", tmp_path / "out"]
        rank = Command(tmp_path / "log", *arguments, **place, RANK="0", WORLD_SIZE="2")
        assert rank.wait() == 74
    assert "GLOO_SOCKET_IFNAME" in rank.err and "Traceback" not in rank.err
