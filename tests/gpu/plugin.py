"""The pytest plugin of `make test-gpu`, whose run may be cut short and may lack packages."""

from pathlib import Path

import pytest

OPTIONAL = {"av", "bitsandbytes", "gguf", "httpx2", "hypothesis", "starlette", "torchao"}


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.pluginmanager.register(ReasonsAtOnce(config))
    if not config.pluginmanager.hasplugin("timeout"):
        config.addinivalue_line("markers", "timeout: ignored without pytest-timeout")
    elif config.option.timeout is None:
        config.option.timeout = 120  # one test that hangs leaves time for the others


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skips a file that imports an optional package which is absent."""
    report = yield
    for name in OPTIONAL if report.failed else ():
        if f"ModuleNotFoundError: No module named '{name}'" in report.longreprtext:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Keeps the tests that depend on the device, in the order in which they were named."""
    order = {item: number for number, item in enumerate(items)}
    yield  # pytest regroups them by their fixtures' parameters
    kept = [i for i in items if "device" in i.fixturenames or i.get_closest_marker("cuda")]
    items[:] = sorted(kept, key=order.get)
    for item in items:
        if config.option.device == "cpu" and item.path.parent != Path(__file__).parent:
            item.add_marker(pytest.mark.skip("`make test` or `test-system` runs it on a CPU"))


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    """Turns off TF32, with which a GPU rounds float32 convolutions as coarsely as float16."""
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)


class ReasonsAtOnce:
    """pytest explains failures and skips at the end, which a run that is killed never reaches."""

    def __init__(self, config):
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if not report.passed:
            reason = report.longrepr[2] if report.skipped else report.longreprtext
            self._config.pluginmanager.get_plugin("terminalreporter").write_line(f"    {reason}")

    def pytest_collectreport(self, report):
        if report.skipped:
            print(f"\n{report.nodeid} SKIPPED: {report.longrepr[2]}")
