import gc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "dkm", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dkm")

SERVICES = Path(__file__).with_name("services")
SLOW_FIXTURES = {"cluster", "shared"}


def pytest_itemcollected(item):
    if SERVICES in item.path.parents or SLOW_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """A test that makes warnings errors must not fail on a socket that an earlier one left open."""
    if any("error" in mark.args for mark in item.iter_markers("filterwarnings")):
        gc.collect()
    return (yield)


@pytest.fixture(autouse=True)
def screen_small_inputs(request, monkeypatch):
    """Small inputs skip the screen and its bounds, which these folders test on small inputs."""
    if request.path.parent.name in ("algorithms", "kernels", "passes"):
        monkeypatch.setattr("dkm.kernels.nearest.scan._LEAST_SCREENED_TERMS", 0)


@pytest.fixture(scope="session")
def shared():
    """Public data sets and reference results, which are too large for the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the shared test data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes, with every listener on loopback."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    ) as local:
        yield local


@pytest.fixture
def client(cluster):
    from distributed import Client

    with Client(cluster) as connected:
        yield connected
