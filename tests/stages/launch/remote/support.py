"""Runs `omnistage stage` for the tests of attached stages."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import eventually

STEPS = Path(__file__).parent / "steps.py"
KEY = "0123456789abcdef" * 4


class Hosted:
    """A running `omnistage stage`."""

    def __init__(self, process, log):
        self.process, self._log = process, log
        self.wait_for("listens at")
        self.address = re.search(r"tcp://\S+", self.log)[0]

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, words, times=1):
        eventually(lambda: self.log.count(words) >= times or self.process.poll() is not None, 120)
        assert self.log.count(words) >= times, self.log


@contextmanager
def hosting(folder, stages, *flags, listen="tcp://127.0.0.1:0", prefix=()):
    """Run the first of these stages."""
    folder.mkdir(exist_ok=True)
    (config := folder / "host.yaml").write_text(json.dumps({"stages": stages}))
    command = [*prefix, sys.executable, "-m", "omnistage", "stage", config, next(iter(stages))]
    with (
        (log := folder / "host.log").open("w") as output,
        subprocess.Popen([*command, "--listen", listen, *flags], stderr=output) as process,
    ):
        try:
            yield Hosted(process, log)
        finally:
            process.terminate()
            process.wait(30)


def step(name, **options):
    return {"type": "function", "call": f"{STEPS}:{name}", **options}


def require_isolation():
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] != ["lo"]:
        pytest.exit("test_isolated.py runs these cases, in a network of their own", 1)
