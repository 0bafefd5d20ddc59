"""Describes the environment of `make test-gpu` and `make bench-gpu`, and refuses an unfit one."""

import platform
import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

# The packages without which no model stage starts.
REQUIRED = [
    *("torch", "transformers", "diffusers", "accelerate", "peft", "huggingface_hub", "anyio"),
    *("greenlet", "llguidance", "msgspec", "psutil", "pyzmq", "ruamel.yaml", "setproctitle"),
    "uvloop",
]
MODULES = {"pyzmq": "zmq", "ruamel.yaml": "ruamel"}


def described(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} of an unknown version"


def main(device: str) -> None:
    if missing := [name for name in REQUIRED if not find_spec(MODULES.get(name, name))]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; set PYTHON to one that has them")
    print(f"Python {platform.python_version()}, {', '.join(map(described, REQUIRED))}")
    if device != "cpu":
        import torch

        if not torch.cuda.is_available():
            sys.exit("torch finds no CUDA device; DEVICE=cpu rehearses without one")
        print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main(sys.argv[1])
