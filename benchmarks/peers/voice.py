"""Times a live conversation with `voice_chat`, from the end of the speech to the first audio."""

import asyncio
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from difflib import SequenceMatcher
from functools import cache, partial
from pathlib import Path
from statistics import mean, median, quantiles

from omnistage import ItemDone, Result, SyncOrchestrator
from omnistage.stage_configs.voice_chat import Voice

from ..voice import config
from .client import Route
from .programs import Program, free_port, omnistage_server
from .scores import Score, Timed, best, contest, score
from .speaker import Question, Turn, conversation

PIPECAT = Path(__file__).parents[2] / ".venv/pipecat/bin/python"
QUESTIONS = (
    "Why is the sky blue?",
    "How do bees make honey?",
    "Tell me about the moon.",
    "What is the capital of France?",
    "How does a bicycle work?",
    "Can you give me a recipe for pancakes?",
    "Who wrote the first computer program?",
    "What should I bring on a long walk?",
    "How far away is the sun?",
    "Why do leaves change in the fall?",
    "What is a good book for children?",
)
TURNS, CONVERSATIONS, MICROPHONES = 10, 4, 50
PIPECAT_FLAGS = (
    "--whisper-type int8",
    "--whisper-type float32",
    "--whisper-type int8 --piper-threads 1",
    "--whisper-type int8 --piper-threads 1 --llm-threads 1",
)


@cache
def questions() -> list[Question]:
    voice = Voice("en_US-john-medium")
    return [Question.of(voice(text, steady=True)) for text in QUESTIONS]


def download() -> None:
    questions()
    with SyncOrchestrator("voice_chat"):
        pass


@contextmanager
def _served(device: str) -> Iterator[tuple[int, Program]]:
    port = free_port()
    flags = (f"--set={stage}.device={device}" for stage in ("listener", "writer"))
    with omnistage_server("voice_chat", port, *flags) as server:
        # This request runs no model.
        request = {"inputs": "Ready?", "outputs": ["question"]}
        server.until(partial(Route(port, "/v1/generate").attempt, request))
        asyncio.run(_converse(port, [0]))
        yield port, server


async def _converse(
    port: int, numbers: list[int], pauses: random.Random | None = None
) -> list[Turn]:
    """Ask these questions in one session. With `pauses`, wait as a listener would between them."""
    turns: list[Turn] = []
    async with conversation(port) as speaker:
        for number in numbers:
            if pauses:
                playing = turns[-1].played_at - time.perf_counter() if turns else 0
                await asyncio.sleep(playing + pauses.uniform(1, 3))
            turns.append(await speaker.ask(questions()[number % len(QUESTIONS)]))
    return turns


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _are_alike(theirs: list[str], ours: list[str]) -> bool:
    """Each contender cuts its own clip, so the transcripts may differ in a word or two."""
    return SequenceMatcher(None, " ".join(theirs), " ".join(ours)).ratio() > 0.7


def _pipecat(flags: str) -> Program:
    return Program(PIPECAT, "-m", f"{__package__}.on_pipecat", *flags.split())


def _ask_pipecat(program: Program, round: int) -> Timed:
    question = questions()[round - 1]
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        Path(file.name).write_bytes(question.clip.wav())
        reply = program.ask(file.name, question.speech_end)
    return _words(reply["transcript"]), reply["latency"]


def _tried(flags: str) -> float:
    with _pipecat(flags) as program:
        return mean(_ask_pipecat(program, round)[1] for round in (1, 2, 3, 4))


def _first_turns(port: int, device: str) -> list[Score]:
    """Each round is one question, in a new conversation."""
    waits: dict[int, float] = {}

    def live(round: int) -> Timed:
        (turn,) = asyncio.run(_converse(port, [round - 1]))
        waits[round] = turn.wait
        return _words(turn.transcript), turn.latency

    def request(omni: SyncOrchestrator, round: int) -> Timed:
        began, first = time.perf_counter(), 0.0
        with omni.stream({"audio": questions()[round - 1].clip}) as events:
            for event in events:
                if isinstance(event, ItemDone):
                    first = first or time.perf_counter() - began
        assert isinstance(event, Result)
        return _words(event["listener"].text), first

    trials = {flags: _tried(flags) for flags in PIPECAT_FLAGS}
    flags = best("Pipecat's settings", trials)
    with (
        SyncOrchestrator(config(device, streaming=True)) as omni,
        _pipecat(flags) as program,
    ):
        contenders: dict[str, Callable[[int], Timed]] = {
            "Pipecat": partial(_ask_pipecat, program),
            "/v1/realtime": live,
            "one request, without the wait": partial(request, omni),
        }
        rounds = contest("The first audio", contenders, len(QUESTIONS), _are_alike)
    peer, ours, single = rounds.values()
    wait = [waits[round + 1] for round in range(len(QUESTIONS))]
    after_wait = [a + b for a, b in zip(wait, single, strict=True)]
    _row("The first audio", "the wait for the turn's end", wait)
    _row("The first audio", "that wait, and then one request", after_wait)
    _row(
        "The first audio",
        "/v1/realtime, beyond that wait",
        [a - b for a, b in zip(ours, wait, strict=True)],
    )
    return [
        score("the wait, and then one request: first audio", after_wait, ours, 2),
        score("Pipecat: first audio", peer, ours, 1),
    ]


def _tenth_turns(port: int, repeats: int) -> Score:
    """One conversation's tenth question is the next one's second, so that they can be compared."""
    starts = [(TURNS - 2) * number for number in range(repeats + 1)]
    talks = [asyncio.run(_converse(port, [*range(at, at + TURNS)])) for at in starts]
    second = [turns[1].latency for turns in talks[1:]]
    tenth = [turns[-1].latency for turns in talks[:-1]]
    _row("The first audio", "the second turn", second)
    _row("The first audio", "the tenth turn", tenth)
    return score("the second turn: the tenth turn's first audio", second, tenth, 1 / 1.2)


def _together(port: int, repeats: int) -> Score:
    scripts = [[*range(3 * number, 3 * number + repeats)] for number in range(CONVERSATIONS)]
    alone = [turn for script in scripts for turn in asyncio.run(_converse(port, script))]

    async def at_once() -> list[list[Turn]]:
        talks = (_converse(port, each, random.Random(n)) for n, each in enumerate(scripts))
        return await asyncio.gather(*talks)

    shared = [turn for turns in asyncio.run(at_once()) for turn in turns]
    if [turn.answer for turn in shared] != [turn.answer for turn in alone]:
        raise SystemExit("the answers of four conversations at once differ from those of one alone")
    for name, turns in (("one alone", alone), (f"{CONVERSATIONS} at once", shared)):
        _row("The first audio", name, [turn.latency for turn in turns])
        gaps = [turn.gaps for turn in turns if turn.gaps]
        count = f"{len(gaps)} of {len(turns)} answers"
        print(f"| Gaps in playback | {name} | {sum(gaps):.3f} in all | {count} | |")
    own, theirs = ([turn.latency for turn in turns] for turns in (shared, alone))
    return score(f"one conversation: the first audio of {CONVERSATIONS} at once", theirs, own, 0.5)


async def _open_microphones(port: int, server: Program) -> None:
    """Print what silent clients cost the server's own process."""
    process = server.processes()[0]
    async with AsyncExitStack() as stack:
        for _ in range(MICROPHONES):
            await stack.enter_async_context(conversation(port))
        await asyncio.sleep(1)
        process.cpu_percent()
        await asyncio.sleep(10)
        share = f"{process.cpu_percent():.0f}% of a core"
        print(f"| {MICROPHONES} open microphones | the server | | {share} | |")


def _row(work: str, name: str, seconds: list[float]) -> None:
    spread = (
        f"90th percentile {quantiles(seconds, n=10, method='inclusive')[-1]:.3f}"
        if seconds[1:]
        else ""
    )
    print(f"| {work} | {name} | {median(seconds):.3f} | {spread} | |", flush=True)


def run(repeats: int, device: str) -> list[Score]:
    with _served(device) as (port, server):
        asyncio.run(_open_microphones(port, server))
        return [*_first_turns(port, device), _tenth_turns(port, repeats), _together(port, repeats)]
