"""Times Whisper against faster-whisper on a backlog, and against the stock pipeline under load."""

import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from transformers import AutoTokenizer, pipeline

from omnistage import Audio, Request, SyncOrchestrator
from omnistage.stage_configs.voice_chat import Voice
from omnistage.stages.cpus import usable_cpus

from ..dynamic import DynamicBatcher, Job
from ..race import all_at_once
from .scores import Score, Timed, best, contest, score

MODELS = ("openai/whisper-tiny", "openai/whisper-small")
VOICE = "en_US-ljspeech-medium"
RATE = 16_000
GREEDY = {"language": "en", "num_beams": 1}
# The clips' transcripts may differ by this share of their words, as int8 rounds differently.
LEAST_SIMILARITY = 0.97
STORY = """The train left early. Nobody on the platform had seen it go. A woman with a green bag
asked the guard about the next one. He looked at his watch and shook his head. There would be
nothing until the evening. She walked back into the town and found a small cafe. The coffee was hot
and the bread was fresh. Outside, the market was opening for the day. Farmers carried boxes of
apples from their trucks. A boy was washing the steps of the bank. She wrote a letter to her
sister. Then she bought a map and climbed the hill behind the church. From the top she could see the
river. It turned twice before it reached the sea. The wind was cold, so she did not stay long. When
she came down, the shops were closing. This time she was at the station an hour too soon."""


def clips() -> list[Audio]:
    """Return 16 clips in a fixed random order, whose lengths are spread from 2 to 30 s."""
    voice = Voice(VOICE)
    sentences = [f"{each.strip(' .')}." for each in " ".join(STORY.split()).split(". ")]
    spoken = [voice(sentence, steady=True).mono(RATE) for sentence in sentences]
    made = []
    for first, seconds in enumerate(np.linspace(2, 30, 16)):
        parts = spoken[first:] + spoken[:first]
        count = np.searchsorted(np.cumsum([*map(len, parts)]), seconds * RATE)
        samples = np.concatenate(parts[: max(1, count)])
        made.append(Audio(np.pad(samples, (0, max(0, int(seconds * RATE) - len(samples)))), RATE))
    return random.Random(0).sample(made, len(made))


def stage(model: str, device: str, **options: Any) -> SyncOrchestrator:
    own = {"type": "task", "model": model, "device": device, "defaults": GREEDY}
    return SyncOrchestrator({"stages": {"t": own | options}})


def served(omni: SyncOrchestrator, work: list[Audio]) -> list[str]:
    return [r["t"].text for r in all_at_once(omni, [Request({"audio": each}) for each in work])]


def _timed(transcribe: Callable[[], list[str]], _round: int = 0) -> Timed:
    began = time.perf_counter()
    return transcribe(), time.perf_counter() - began


def _similar(theirs: list[str], ours: list[str]) -> bool:
    a, b = [[w.strip(".,").lower() for w in " ".join(each).split()] for each in (theirs, ours)]
    return SequenceMatcher(None, a, b, autojunk=False).ratio() >= LEAST_SIMILARITY


def _faster_whisper(
    folder: str, precision: str, device: str, work: list[Audio]
) -> Callable[[], list[str]]:
    """Return faster-whisper's transcription of `work`, with the best split of the cores."""
    from faster_whisper import WhisperModel

    def transcribe(model: Any, workers: int) -> list[str]:
        def text(clip: Audio) -> str:
            settings = {"beam_size": 1, "temperature": 0, "without_timestamps": True}
            segments, _ = model.transcribe(clip.samples, language="en", **settings)
            return "".join(segment.text for segment in segments).strip()

        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(text, work))

    splits = {}
    for workers in {1, usable_cpus()}:
        cores = {"cpu_threads": usable_cpus() // workers, "num_workers": workers}
        model = WhisperModel(folder, device, compute_type=precision, **cores)
        splits[f"{workers} workers"] = partial(transcribe, model, workers)
    return splits[best("faster-whisper", {name: _timed(run)[1] for name, run in splits.items()})]


def _converted(model: str, folder: str) -> str:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(model).convert(folder, force=True)
    AutoTokenizer.from_pretrained(model).backend_tokenizer.save(f"{folder}/tokenizer.json")
    return folder


def run_backlog(repeats: int, device: str, models: tuple[str, ...] = MODELS) -> list[Score]:
    work, scores = clips(), []
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            _converted(model, folder)
            for precision, quantization in (("float32", None), ("int8", "int8")):
                peer = _faster_whisper(folder, precision, device, work)
                name = f"{model.removeprefix('openai/')} in {precision}, 16 clips"
                own = partial(stage, model, device, quantization=quantization)
                with own() as one, own(replicas=usable_cpus(), threads=1) as several:
                    runs: dict[str, Any] = {
                        "faster-whisper": peer,
                        "omnistage": partial(served, one, work),
                        "a replica for each core": partial(served, several, work),
                    }
                    timed = {key: partial(_timed, run) for key, run in runs.items()}
                    theirs, *ours = contest(name, timed, repeats, _similar).values()
                for how, times in zip(("", ", with replicas"), ours, strict=True):
                    scores.append(score(f"faster-whisper: {name}{how}", theirs, times, 1.25))
    return scores


def run_first_clips(repeats: int, device: str) -> list[Score]:
    work, firsts, seconds = clips(), [], []
    for _ in range(repeats):
        with stage(MODELS[0], device) as omni:
            rounds = [_timed(partial(served, omni, work)) for _ in range(2)]
        if rounds[0][0] != rounds[1][0]:
            raise SystemExit("the first 16 transcripts differ from the next 16")
        firsts.append(rounds[0][1])
        seconds.append(rounds[1][1])
    for name, each in (("the first 16", firsts), ("the next 16", seconds)):
        print(f"| whisper-tiny after start-up | {name} | {median(each):.3g} | | |", flush=True)
    return [score("its next 16 clips: its first 16", seconds, firsts, target=1 / 1.2)]


def run_arrivals(repeats: int, device: str) -> list[Score]:
    """Compare median latencies, with Poisson arrivals at 0.7 of the stock pipeline's throughput."""
    work = clips()
    stock = pipeline("automatic-speech-recognition", MODELS[0], device=device)

    def batch(jobs: list[Job]) -> list[str]:
        samples = [work[job.seed].samples for job in jobs]
        outputs = stock(samples, batch_size=len(jobs), generate_kwargs=GREEDY)
        return [output["text"].strip() for output in outputs]

    def backlog(size: int) -> list[str]:
        jobs = [Job(0, at) for at in range(len(work))]
        return [text for at in range(0, len(jobs), size) for text in batch(jobs[at : at + size])]

    backlog(16)
    trials = {str(size): _timed(partial(backlog, size))[1] for size in (4, 8, 16)}
    size = best("the stock pipeline's batch size", trials)
    rate = 0.7 * len(work) / trials[size]

    def latencies(ask: Callable[[int], str], round: int) -> Timed:
        due = np.random.default_rng(round).exponential(1 / rate, 2 * len(work)).cumsum()
        due += time.perf_counter()

        def one(at: int) -> Timed:
            time.sleep(max(0, due[at] - time.perf_counter()))
            return ask(at % len(work)), time.perf_counter() - due[at]

        with ThreadPoolExecutor(len(due)) as pool:
            texts, seconds = zip(*pool.map(one, range(len(due))), strict=True)
        return texts, median(seconds)

    with DynamicBatcher(batch, int(size), False) as peer, stage(MODELS[0], device) as omni:
        asks = {
            "dynamic batching": lambda at: peer(Job(0, at)),
            "omnistage": lambda at: omni.generate({"audio": work[at]})["t"].text,
        }
        name = f"whisper-tiny, median latency at {rate:.2g} clips/s"
        times = contest(name, {k: partial(latencies, ask) for k, ask in asks.items()}, repeats)
    theirs, ours = times.values()
    return [score("the stock pipeline: Whisper's median latency", theirs, ours, 2)]
