"""Folders in a bucket, on an S3 server in this process, and on mounts that lack locks or links."""

import errno
import fcntl
import logging
import os
import shutil
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from support import SMALL_DIGITS, Command, outputs, read_all, save_class_folders

import proxygen
from proxygen.errors import Refused
from proxygen.store import buckets, files, locks
from proxygen.store.folder import Folder
from proxygen.store.receipts import Part

SECRET = "never-to-be-written-down"


@pytest.fixture(scope="module")
def client():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "tester")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield (client := fsspec.filesystem("s3", use_listings_cache=False))
        client.clear_instance_cache()
    server.stop()


@pytest.fixture
def bucket(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROXYGEN_CACHE", str(tmp_path / "cache"))
    client.mkdir(name := uuid.uuid4().hex)
    yield f"s3://{name}"
    assert not Path("s3:").exists()


def downloaded(client, url):
    client.get(url, str(path := Path(uuid.uuid4().hex).absolute()), recursive=True)
    return path


@pytest.mark.slow
def test_a_run_in_a_bucket_equals_a_local_one(bucket, client, tmp_path):
    changes = [
        *SMALL_DIGITS,
        "generator.width=8",
        "evaluate.attack_steps=3",
        "model.attack_steps=1",
    ]
    changes += ["fit_classifier.checkpoint_every=40", "generator.checkpoint_every=20"]
    changes += ["train.checkpoint_every=5"]
    local = proxygen.run(pipeline="digits", set=changes, out="local")
    flags = [f"--set={each}" for each in changes]
    command = Command(tmp_path / "log", "run", "digits", *flags, "--out", f"{bucket}/run")
    assert command.wait() == 0, command.err
    assert f"{bucket}/run/report.html" in command.err and f"{local.gain * 100:+.1f}" in command.out

    copy = downloaded(client, f"{bucket}/run")
    assert outputs(copy) == outputs(Path("local"))
    assert proxygen.verify(dir=copy).parts == proxygen.verify(dir=f"{bucket}/run").parts
    assert proxygen.filter(labels=copy / "labels", min_confidence=0.2, out="again").complete
    written = b"".join(path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert SECRET.encode() not in written + command.err.encode()

    settings = {"pipeline": "digits", "set": changes, "reuse": f"{bucket}/run"}
    pilot = proxygen.run(**settings, pilot=True, pilot_count=8, out=f"{bucket}/pilot")
    paths = copy, Path(bucket, "pilot")
    theirs, ours = (Folder.open(path / "generator").finished(0) for path in paths)
    assert ours == theirs and client.exists(pilot.grid)


def test_every_input_may_be_a_url(bucket, client, generator, robust):
    save_class_folders(Path("photos"), "0123456789", 4)
    for path in Path("photos").absolute(), generator, robust:
        client.put(str(path), f"{bucket}/{path.name}", recursive=True)
    assert (
        proxygen.import_data(source=f"{bucket}/photos", out=f"{bucket}/real").out
        == f"{bucket}/real"
    )
    assert np.array_equal(read_all(f"{bucket}/real")[0], read_all("photos")[0])
    assert len(list(proxygen.open_stream(f"{bucket}/real"))) == 40
    proxygen.export(dir=f"{bucket}/real", out=f"{bucket}/real.npz")
    assert read_all(f"{bucket}/real.npz")[1] == read_all("photos")[1]
    for _ in range(2):
        proxygen.export(dir=f"{bucket}/robust", out=f"{bucket}/model.pt2")

    shutil.rmtree("cache")
    proxygen.sample(
        model=f"{bucket}/generator", count=30, steps=1, shard_size=10, out=f"{bucket}/pool"
    )
    proxygen.label(images=f"{bucket}/pool", classifier=f"{bucket}/model.pt2", out="labels")
    assert proxygen.filter(labels="labels", min_confidence=0, out=f"{bucket}/proxy").count == 30
    assert not list(Path("cache").rglob("*.tar")) and not list(Path("cache").glob("shards/[!.]*"))

    client.pipe(f"{bucket}/photos/0/new.png", Path("photos/0/0.png").read_bytes())
    assert len(proxygen.open_dataset(f"{bucket}/photos")) == 41
    with pytest.raises(Refused, match="runs only from this machine"):
        proxygen.load_classifier(f"{bucket}/net.py:load")


def test_a_killed_training_ends_on_a_machine_with_an_empty_disk(bucket, client, digits, tmp_path):
    proxygen.import_data(source=digits, out=f"{bucket}/real")
    flags = [
        "train",
        "--real",
        f"{bucket}/real",
        "--steps",
        120,
        "--attack-steps",
        1,
        "--checkpoint-every",
        40,
    ]
    killed = Command(tmp_path / "log", *flags, "--out", f"{bucket}/model")
    assert (
        killed.signal_when(
            lambda: client.exists(f"{bucket}/model/checkpoints/000000040.json"), signal.SIGKILL
        )
        == -9
    )
    shutil.rmtree("cache")
    resumed = Command(tmp_path / "log", *flags, "--out", f"{bucket}/model")
    assert resumed.wait() == 0 and "Resuming from step" in resumed.err
    assert Command(tmp_path / "log", *flags, "--out", tmp_path / "local").wait() == 0
    assert outputs(downloaded(client, f"{bucket}/model")) == outputs(tmp_path / "local")


def test_a_shard_counts_only_once_it_is_whole_and_has_its_receipt(
    bucket, client, generator, monkeypatch
):
    settings, write = {"model": generator, "count": 30, "steps": 1, "shard_size": 10}, buckets.write

    def failing(path, content):
        if path.name == "000001.tar":
            write(path, content[:2048])
            raise ConnectionError("cut off")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(buckets, "write", failing)
        proxygen.sample(**settings, out=f"{bucket}/pool")
    assert proxygen.status(dir=f"{bucket}/pool").count == 10
    for worker in "1/2", "0/2":
        proxygen.sample(**settings, worker=worker, out=f"{bucket}/pool")
    proxygen.sample(**settings, out="local")
    assert outputs(downloaded(client, f"{bucket}/pool")) == outputs(Path("local"))

    client.pipe(f"{bucket}/pool/000002.tar", Path("local/000001.tar").read_bytes())
    with pytest.raises(Refused, match=f"{bucket}/pool/000002.tar is altered"):
        read_all(f"{bucket}/pool")
    assert proxygen.verify(dir=f"{bucket}/pool", repair=True).to_redo == 1


def test_train_fetches_each_shard_once_or_says_that_they_do_not_fit(bucket, digits, monkeypatch):
    proxygen.import_data(source=digits / "train", out=f"{bucket}/pool")
    settings = {"real": digits, "synthetic": f"{bucket}/pool", "steps": 1}
    with (
        monkeypatch.context() as patch,
        pytest.raises(Refused, match=f"{bucket}/pool.*does not fit"),
    ):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        proxygen.train(**settings, out="first")
    fetched, download = [], buckets.download
    monkeypatch.setattr(buckets, "download", lambda *both: (fetched.append(both), download(*both)))
    for out in "first", "second":
        proxygen.train(**settings, out=out)
    assert len(fetched) == 1


def test_what_cannot_be_reached_is_refused_by_its_url(bucket, monkeypatch):
    from moto.core.authorization import enable_iam_authentication

    with pytest.raises(Refused, match="s3://no-such-bucket/run.*bucket exists"):
        proxygen.import_data(source="digits", out="s3://no-such-bucket/run")
    with pytest.raises(Refused, match=f"{bucket}/slip does not exist"):
        proxygen.status(dir=f"{bucket}/slip")
    with pytest.raises(Refused, match="Cannot open s4://bucket/run"):
        proxygen.status(dir="s4://bucket/run")
    with pytest.raises(Refused, match="credentials in the environment") as refusal:
        proxygen.status(dir=f"s3://key:{SECRET}@bucket/run")
    assert SECRET not in str(refusal.value)
    with (
        enable_iam_authentication(),
        pytest.raises(Refused, match=f"Access to {bucket}/run.* is refused"),
    ):
        proxygen.import_data(source="digits", out=f"{bucket}/run")


def test_a_server_that_stays_away_is_a_passing_fault(bucket, client, monkeypatch):
    from botocore.exceptions import EndpointConnectionError

    async def away(*arguments, **keywords):
        raise EndpointConnectionError(endpoint_url="the server")

    monkeypatch.setattr(type(client), "_call_s3", away)
    with pytest.raises(proxygen.Fault, match=f"Cannot reach {bucket}/run"):
        proxygen.status(dir=f"{bucket}/run")


@pytest.mark.parametrize("to", ["slurm", "kubernetes"])
def test_a_sweep_is_submitted_into_a_bucket_with_no_volume_and_no_credential(to, bucket):
    settings = {"pipeline": "digits", "sweep": ["model.eps=1/16,1/8"], "out": f"{bucket}/run"}
    submitted = proxygen.submit(**settings, to=to, dry_run=True)
    text = "".join(Path(each).read_text() for each in submitted.files)
    assert f"--out={bucket}/run" in text and SECRET not in text and "persistentVolume" not in text
    assert (text.count("--only=generator"), text.count("--only=model@")) == (1, 2)
    assert proxygen.status(dir=f"{bucket}/run").missing == 15


@pytest.fixture(params=["a bucket", "no flock", "flock on one node"])
def place(request, tmp_path, monkeypatch):
    def flock(*arguments):
        if request.param == "no flock":
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    return (
        Path(request.getfixturevalue("bucket"), "x")
        if request.param == "a bucket"
        else tmp_path / "x"
    )


def test_workers_that_start_together_agree(place):
    def work(number):
        folder = Folder.claim(
            place, "sample", {}, plan=["0:1"], facts={"fit": number}, lasting=["fit"]
        )
        folder.publish(0, Part({"000000.tar": bytes([number]) * 9999}, 1), 0)
        return folder.facts["fit"], folder.read(folder.finished(0), "000000.tar")

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(work, range(6)))) == 1


def test_a_lock_of_another_machine_holds_while_it_is_renewed_and_then_lapses(place, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    with (
        locks.locked(place / ".training"),
        pytest.raises(BlockingIOError),
        locks.locked(place / ".training", wait=False),
    ):
        pass
    files.touch(place / locks.LOCKS / "training+elsewhere+1+0")
    began = time.monotonic()
    with locks.locked(place / ".training", wait=False):
        assert time.monotonic() - began > 1
    assert not files.names(place / locks.LOCKS)


def test_a_filter_keeps_its_earlier_shards_where_there_are_no_hard_links(
    generator, labellers, digits, tmp_path, monkeypatch
):
    def link(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    monkeypatch.chdir(tmp_path)
    for count in 40, 80:
        proxygen.sample(model=generator, count=count, steps=1, shard_size=40, out="pool")
        proxygen.label(images="pool", classifier=labellers[0], out="labels")
        proxygen.filter(labels="labels", min_confidence=0, per_class=2, out="proxy")
        assert proxygen.train(real=digits, synthetic="proxy", steps=1, out="model").steps == 1
    (kept,) = Path("proxy/.superseded").iterdir()
    assert proxygen.verify(dir=kept).parts == 1


def test_a_url_whose_store_has_real_folders_works_too(generator, tmp_path, monkeypatch):
    """As SFTP's has. fsspec's `local` is one that needs no server."""
    monkeypatch.chdir(tmp_path)
    for out in "local://through/pool", "plain":
        proxygen.sample(model=generator, count=20, steps=1, shard_size=10, out=out)
    assert outputs(Path("through/pool")) == outputs(Path("plain"))
    assert not list(Path().rglob("*.partial"))
