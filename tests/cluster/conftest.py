import pytest

import parakit as pk
from tests.cluster.kernel import Kernel


@pytest.fixture(scope="session")
def shared_cluster():
    with pk.Cluster(4, device="cpu") as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Four ranks that can communicate. They may hold variables from earlier tests."""
    if shared_cluster.status().refusal or shared_cluster.world_size != 4:
        shared_cluster.restart(4)
    return shared_cluster


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        # OpenMP's threads do not survive a fork, so ranks forked from here would hang.
        kernel.run("import torch; torch.set_num_threads(2); torch.ones(512, 512) @ torch.ones(512, 512);")
        kernel.run(
            "import parakit as pk\n%load_ext parakit\ncluster = pk.Cluster(4, device='cpu', threads=2)"
        )
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    """A real Jupyter kernel with four ranks in `cluster`."""
    shared_kernel.run("if cluster.status().refusal: cluster.restart()")
    return shared_kernel


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"shared_cluster", "shared_kernel"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)
