"""Compares the shipped quick start with the script that one would write without omnistage."""

from functools import partial
from typing import Any

from omnistage import Request, SyncOrchestrator
from omnistage.cli.overrides import overridden
from omnistage.orchestrator.config.loading import read_source
from omnistage.orchestrator.config.schema import load_config
from training.sentences import SENTENCES

from .plain_script import PlainScript
from .race import all_at_once, race, same_pictures

Made = list[tuple[str, Any]]


def script_settings(device: str) -> dict[str, Any]:
    """Return what the plain script needs to do the same as the shipped config."""
    stages: dict[str, Any] = load_config("quickstart").stages
    writer, painter = stages["writer"], stages["painter"]
    return {
        "writer": writer.model,
        "template": writer.template,
        "choices": writer.defaults["choices"],
        "caption": stages["caption"].call.rpartition(":")[0],
        "painter": painter.model,
        "defaults": painter.defaults,
        "device": device,
    }


def stage_settings(device: str) -> list[str]:
    """Return the values for `--set` that give the stages the plain script's device and dtype."""
    own = f"device={device}", "dtype=float32"
    return [f"{stage}.{option}" for stage in ("writer", "painter") for option in own]


def _same(expected: Made, got: Made) -> bool:
    return all(
        text == other and same_pictures([a], [b])
        for (text, a), (other, b) in zip(expected, got, strict=True)
    )


def run(repeats: int, device: str) -> None:
    def work(count: int, round: int) -> list[tuple[str, int]]:
        """Return a round's requests. Each starts with that number, to miss the prefix cache."""
        numbers = range(round * count, (round + 1) * count)
        return [(f"{round}. {SENTENCES[number % len(SENTENCES)][0]}", number) for number in numbers]

    def scripted(count: int, round: int) -> Made:
        return [script(sentence, seed) for sentence, seed in work(count, round)]

    def served(omni: SyncOrchestrator, count: int, round: int) -> Made:
        results = all_at_once(omni, [Request(*each) for each in work(count, round)])
        if any(
            r["writer"].usage.prompt_tokens - r["writer"].usage.cached_tokens < 3 for r in results
        ):
            raise SystemExit("a whole sentence came from the prefix cache")
        return [(result["caption"].value, result["painter"].images[0]) for result in results]

    def pipeline(*settings: str) -> SyncOrchestrator:
        changes = [*stage_settings(device), *settings]
        return SyncOrchestrator(overridden(read_source("quickstart"), changes))

    script = PlainScript(script_settings(device))
    with pipeline() as reusing, pipeline("writer.prefix_reuse=false") as not_reusing:
        contenders = {
            "plain script": partial(scripted, 16),
            "omnistage": partial(served, reusing, 16),
            "omnistage, prefix reuse off": partial(served, not_reusing, 16),
        }
        race("Quick start, 16 at once", dict(contenders), _same, repeats)
        contenders = {
            "plain script": partial(scripted, 1),
            "omnistage, prefix reuse off": partial(served, not_reusing, 1),
        }
        race("Quick start, one alone", dict(contenders), _same, 4 * repeats)
