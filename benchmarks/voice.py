"""Times `voice_chat`, from a spoken question to the first audio of a five-sentence answer."""

import time
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from omnistage import Audio, ItemDone, Result, StageDone, SyncOrchestrator
from omnistage.orchestrator.config.loading import Source, read_source
from omnistage.stage_configs.voice_chat import Voice

from .race import race

QUESTIONS = (
    "Why is the sky blue?",
    "How do bees make honey?",
    "Tell me about the moon.",
    "What should I see in Paris?",
    "How does a bicycle work?",
    "Why do cats purr?",
)
# Five sentences, of whatever length the model gives them.
PARAMS: dict[str, dict[str, Any]] = {
    "writer": {"regex": r"[A-Z][^.!?\n]+\.( [A-Z][^.!?\n]+\.){4}", "max_tokens": 400},
    "voice": {"steady": True},
}


class Answer(NamedTuple):
    """One answer's clips, and its times in seconds from the question."""

    heard_s: float
    first_s: float
    whole_s: float
    silent_s: float  # the gaps between sentences, for a player that starts at the first clip
    clips: list[Audio]


def config(device: str, streaming: bool) -> Source:
    source = read_source("voice_chat")
    stages = {name: dict(options) for name, options in source.data["stages"].items()}
    stages["listener"]["device"] = stages["writer"]["device"] = device
    if not streaming:  # the voice still speaks a sentence at a time, once the text is whole
        edge = {"from": "writer.text", "each": "omnistage.plugin:split_sentences"}
        stages["voice"]["inputs"] = {"text": edge}
    return replace(source, data=source.data | {"stages": stages})


def _ask(omni: SyncOrchestrator, question: Audio) -> Answer:
    began, arrivals, clips = time.perf_counter(), [], []
    with omni.stream({"audio": question}, params=PARAMS) as events:
        for event in events:
            now = time.perf_counter() - began
            if isinstance(event, StageDone) and event.stage == "listener":
                heard = now
            elif isinstance(event, ItemDone):
                arrivals.append(now)
                clips.append(event.output.value)
            elif isinstance(event, Result) and len(clips) != 5:
                raise SystemExit(f"not five sentences: {event['writer'].text}")
    played, silent = arrivals[0], 0.0
    for arrival, clip in zip(arrivals, clips, strict=True):
        silent += max(0, arrival - played)
        played = max(played, arrival) + clip.seconds
    return Answer(heard, arrivals[0], now, silent, clips)


def run(repeats: int, device: str) -> None:
    speaker = Voice("en_US-john-medium")
    questions = [speaker(QUESTIONS[n % len(QUESTIONS)], steady=True) for n in range(repeats + 1)]
    with (
        SyncOrchestrator(config(device, streaming=False)) as plain,
        SyncOrchestrator(config(device, streaming=True)) as streaming,
    ):
        answers = race(
            "voice_chat, to the first audio",
            {
                "plain edges": lambda round: _ask(plain, questions[round]),
                "a streaming edge": lambda round: _ask(streaming, questions[round]),
            },
            lambda a, b: bool(a.clips == b.clips),
            repeats,
            measure=lambda answer: float(answer.first_s),
        )
    for name, each in answers.items():
        for what, field in (("transcript", 0), ("whole answer", 2), ("gaps in playback", 3)):
            print(f"| voice_chat, {what} | {name} | {median(a[field] for a in each):.3f} | | |")
