"""`omnistage download`: fills the hub's cache with the files that some pipelines load.

Only a stage's own loaders know those files, so each stage in turn is built in a process of its own.
`workers/checkpoints/fetch.py` is that process."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from ..orchestrator.config.loading import Source
from ..orchestrator.config.schema import load_config
from ..stages.callables import name_of
from ..stages.cpus import usable_cpus
from ..stages.options.common import StageOptions
from ..transport.codec import Codec
from ..transport.errors import StageError
from ..transport.messages import Load
from .logs import note, printable

_OFFLINE = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def download(sources: list[Source], args: Namespace) -> int:
    """Fetch every stage's files, and return the exit status. One failure does not stop the rest."""
    from huggingface_hub.constants import HF_HUB_CACHE  # slow to import

    configs, failed = [load_config(source) for source in sources], []
    for config in configs:
        for name, options in config.stages.items():
            label = f"{Path(config.origin).name}: {name}" if configs[1:] else name
            if options.run_site.address:
                note(f"{label}: skipped, as it is attached; --set {name}.address=null includes it")
                continue
            try:
                commits = _fetch(name, options.of_replica(0), args.verbose)
            except StageError as error:
                note(f"{label}: failed: {error}\n{error.traceback * args.verbose}", end="")
                failed.append(label)
                continue
            used = "".join(f", {model} at {commit[:12]}" for model, commit in commits.items())
            print(printable(f"{label}: done{used}"), flush=True)
    if failed:
        raise StageError(f"the download is not complete; it failed for {', '.join(failed)}")
    advice = f"copy {HF_HUB_CACHE} and set HF_HUB_OFFLINE=1 there"
    print(printable(f"To run offline on another machine, {advice}."))
    return 0


def _fetch(name: str, options: StageOptions, verbose: bool) -> dict[str, str]:
    """Build one stage in a new process, and return the commit of each model that it pinned."""
    kind, codec = name_of(type(options)), Codec(local=False)
    load = Load(name, 0, options, usable_cpus(), kind=kind, import_path=[*map(str, sys.path)])
    # The config may be written for the offline machine.
    own = {key: str(value) for key, value in options.env.items() if key not in _OFFLINE}
    # transformers would also fetch a converted copy of old weights, which it never loads.
    env = {"DISABLE_SAFETENSORS_CONVERSION": "1", **os.environ, **own}
    process = subprocess.run(
        [sys.executable, "-P", "-m", "omnistage.workers.checkpoints.fetch", *["-v"] * verbose],
        input=bytes(codec.frame([codec.encode(load)])),
        stdout=subprocess.PIPE,
        env=env,
    )
    if not process.stdout:
        raise StageError(f"its process ended with the status {process.returncode}")
    answer = json.loads(process.stdout)
    if "error" in answer:
        raise StageError(answer["error"], traceback=answer["traceback"])
    return dict(answer["commits"])
