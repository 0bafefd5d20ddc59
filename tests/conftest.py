import pytest
from hypothesis import settings

from omnistage.workers.__main__ import importing

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="for `device`")


@pytest.fixture(scope="session")
def device(request):
    """The device under test. `make test-gpu` runs the tests that take this fixture."""
    return request.config.getoption("device")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking the model libraries again and again."""
    with importing():
        return (yield)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")
