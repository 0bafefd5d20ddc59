"""Runs a program in a network namespace that has only loopback.

By default, Ray looks up cloud metadata and a public address, and its proxy listens on every
interface.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import psutil
from huggingface_hub.constants import HF_HUB_CACHE

# The PID namespace kills any process that is left behind.
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
UNSHARE += ["--map-root-user"] * (os.geteuid() != 0)
_MARK = "OMNISTAGE_ISOLATED"


def is_isolated() -> bool:
    up = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    return _MARK in os.environ and up == ["lo"]


def isolated(command: Sequence[str], **how: Any) -> int:
    """Run a command in new namespaces, with a new folder as its HOME. Return its exit status."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's sockets need a short path
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            _MARK: "1",
            "HOME": home,
            "TMPDIR": home,
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        script = 'ip link set lo up && "$@"; exit'  # the shell stays, to reap orphans
        whole = [*UNSHARE, "sh", "-c", script, "-", *command]
        return subprocess.run(whole, env=env, **how).returncode


def run_isolated() -> NoReturn:
    """Start this program again in isolation, and exit with its status."""
    if _MARK in os.environ:
        raise SystemExit("the new network has more than loopback")
    raise SystemExit(isolated(sys.orig_argv))
