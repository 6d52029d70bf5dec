import os

import pytest
import torch
from support import save_generator

import proxygen


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="show the GPU, for tests/test_gpu.py")


def pytest_configure(config):
    # The other tests ask for equal bits, which only a CPU gives.
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # Or the compiler would load torch anew for its workers, and for each instruction set.
        os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "1"}


@pytest.fixture(scope="session", autouse=True)
def surroundings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROXYGEN_CACHE", str(tmp_path_factory.mktemp("cache")))
        # No test may reach a real bucket, or look for a machine's credentials.
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        # Results are bit-exact at one thread count, here and in the processes that tests start.
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        # It waits for the disk, against a loss of power that no test can cause.
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def four_threads():
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Holds the folders below, which tests read and must copy before they change them."""
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def digits(shared):
    proxygen.import_data(source="digits", out=shared / "digits")
    return shared / "digits"


@pytest.fixture(scope="session")
def generator(shared):
    """Random weights, saved by diffusers itself."""
    return save_generator(shared / "generator")


@pytest.fixture(scope="session")
def labellers(shared, digits):
    paths = [shared / "labeller-0", shared / "labeller-1"]
    for seed, path in enumerate(paths):
        proxygen.fit_classifier(data=digits, out=path, steps=60, seed=seed)
    return paths


@pytest.fixture(scope="session")
def samples(shared, generator):
    proxygen.sample(model=generator, count=250, steps=3, shard_size=100, out=shared / "samples")
    return shared / "samples"


@pytest.fixture(scope="session")
def labels(shared, samples, labellers):
    proxygen.label(images=samples, classifier=labellers, precision="float32", out=shared / "labels")
    return shared / "labels"


@pytest.fixture(scope="session")
def proxy(shared, labels):
    proxygen.filter(labels=labels, min_confidence=0.5, out=shared / "proxy")
    return shared / "proxy"


@pytest.fixture(scope="session")
def robust(shared, digits):
    proxygen.train(real=digits, eps="1/8", steps=150, attack_steps=3, out=shared / "robust")
    return shared / "robust"
