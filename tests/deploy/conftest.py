import contextlib

import pytest

from tests.deploy.cluster import Cluster
from tests.deploy.network import HOST


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack, HOST)
