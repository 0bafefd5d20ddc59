"""Times omnistage against its peers, and prints Markdown tables.

Exits non-zero if any outputs differ. Needs the `bench` extra, and the llama.cpp, infinity-emb and
Pipecat that `make bench-peers` sets up.
"""

import argparse
import platform
from importlib.metadata import distributions
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from omnistage.stages.cpus import usable_cpus

from ..race import HEADING
from . import embeddings, handoff, overhead, pictures, resources, text, transcripts, voice, widths
from .isolation import is_isolated, run_isolated
from .scores import plot, table

SUITES = {
    "hops": overhead.run_hops,
    "http": overhead.run_http,
    "handoff": handoff.run,
    "pictures": pictures.run,
    "text": text.run,
    "widths": widths.run,
    "fp8": widths.run_fp8,
    "whisper": transcripts.run_backlog,
    "first-clips": transcripts.run_first_clips,
    "arrivals": transcripts.run_arrivals,
    "embeddings": embeddings.run,
    "voice": voice.run,
    "queue": resources.run_queue,
    "idle": resources.run_idle,
}
LIBRARIES = (
    "torch",
    "transformers",
    "diffusers",
    "sentence-transformers",
    "pyzmq",
    "ray",
    "litserve",
    "mosec",
    "faster-whisper",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
parser.add_argument("--only", choices=SUITES, nargs="+", default=SUITES)
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--device", default="cpu")
parser.add_argument("--plot", type=Path, help="a file for a picture of the ratios")
args = parser.parse_args()

if not is_isolated():
    # The models are downloaded while the hub is within reach.
    for model in embeddings.MODELS if "embeddings" in args.only else ():
        SentenceTransformer(model)
    if "voice" in args.only:
        voice.download()
    if set(args.only) - {"embeddings", "voice"}:
        for loader in (AutoTokenizer, AutoModelForCausalLM):
            for model in widths.MODELS:
                loader.from_pretrained(model)
        for model in transcripts.MODELS:
            pipeline(model=model)
        transcripts.clips()
    run_isolated()

torch.set_num_threads(usable_cpus())
installed = (each for name in LIBRARIES for each in distributions(name=name))
libraries = ", ".join(f"{each.name} {each.version}" for each in installed)
print(f"{args.device}, {usable_cpus()} threads, {platform.machine()}, {libraries}\n\n{HEADING}")
scores = [score for name in args.only for score in SUITES[name](args.repeats, args.device)]
print(f"\n{table(scores)}")
if args.plot:
    plot(scores, args.plot)
