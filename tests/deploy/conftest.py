import contextlib

import pytest

from tests.deploy.cluster import Cluster
from tests.deploy.network import HOST, Network


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack, HOST)


@pytest.fixture
def network():
    with contextlib.ExitStack() as stack:
        yield Network(stack)
