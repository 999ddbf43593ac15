import os

import pytest
from hypothesis import settings

# Triton reads this as it is imported, which torch may do in any test. Asking torch whether there
# is a GPU would cost every test process its import.
os.environ.setdefault("TRITON_INTERPRET", "0" if os.path.exists("/dev/nvidiactl") else "1")
# Tests run several models in one process, and OpenMP threads that spin would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def usage_log_away_from_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
