import pytest
from control_plane import ControlPlane, Namespace
from support import Processes


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("control-plane")) as processes:
        yield ControlPlane(processes)


@pytest.fixture
def namespace(cluster):
    return Namespace(cluster)
