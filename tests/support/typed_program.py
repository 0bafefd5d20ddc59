"""A user's program for `mypy --strict`. Each line with `type: ignore` must be an error."""

from pathlib import Path
from typing import assert_type

from omnistage import (
    CallDone,
    DiffusionOptions,
    DiffusionOutput,
    Edge,
    FunctionOptions,
    FunctionOutput,
    Orchestrator,
    PipelineConfig,
    ReplicaHealth,
    Result,
    StageDone,
    StageHandle,
    SyncOrchestrator,
    SyncSession,
    TextDelta,
    TextOptions,
    TextOutput,
    create_app,
)
from omnistage.options import ServeOptions, TeaCache


async def refine(prompt: str, painter: StageHandle[DiffusionOutput]) -> list[int]:
    async with painter.stream(prompt=prompt) as events:
        async for event in events:
            if isinstance(event, StageDone):
                print(event.stats.reused)
    return assert_type((await painter(prompt=prompt)).seeds, list[int])


CONFIG = PipelineConfig(
    stages={
        "writer": TextOptions(model="a/b", dtype="bfloat16", defaults={"max_tokens": 9}),
        "painter": DiffusionOptions(model="c/d", cache=TeaCache(), idle_timeout=60),
        "refine": FunctionOptions(
            call=refine,
            calls=["painter"],
            inputs={"prompt": Edge("writer.text", transform=str.strip)},
        ),
        "plain": {"type": "function", "call": "./steps.py:plain"},
        "bare": lambda prompt: prompt,
    },
    result_cache=Path("cache"),
    serve=ServeOptions(model="mine"),
)
app = create_app(CONFIG, api_keys=["key"])


def blocking() -> None:
    with SyncOrchestrator(CONFIG) as omni:
        result = assert_type(omni.generate("a", seed=1, params={"writer": {"top_k": 1}}), Result)
        assert_type(result.output("writer", TextOutput).text, str)
        assert_type(result.output("bare", list[FunctionOutput]), list[FunctionOutput])
        assert_type(result.save("out"), Path)
        assert_type(omni.health()["writer"][0], ReplicaHealth)
        with omni.stream({"prompt": "a"}, keep_items=True) as events:
            for event in events:
                if isinstance(event, TextDelta | CallDone):
                    assert_type(event.stage, str)
        with omni.generate_many(["a", "b"], concurrency=2) as outcomes:
            assert_type(next(outcomes)[0], int)
        with omni.session(tenant="me") as chat:
            assert_type(chat, SyncSession)
            assert_type(chat.generate("a", seed=1), Result)
            with chat.listen(speak=False) as live:
                live.played(1.5)
            chat.stream("a", sead=1)  # type: ignore[call-arg]
            chat.listen(speak="no")  # type: ignore[arg-type]
        omni.generate("a", sead=1)  # type: ignore[call-arg]
        omni.stream("a", seed="1")  # type: ignore[arg-type]
        omni.generate_many(["a"], timeout=1)  # type: ignore[call-arg]
        omni.session(seed=1)  # type: ignore[call-arg]
        omni.scale("writer", "2")  # type: ignore[arg-type]
        print(result.output("writer", TextOutput).images)  # type: ignore[attr-defined]


async def awaiting() -> None:
    async with Orchestrator({"stages": {"writer": TextOptions(model="a/b")}}) as omni:
        assert_type(await omni.generate("a"), Result)


TextOptions(modle="a/b")  # type: ignore[call-arg]
TextOptions(model="a/b", dtype="float17")  # type: ignore[arg-type]
FunctionOptions(call=3)  # type: ignore[arg-type]
