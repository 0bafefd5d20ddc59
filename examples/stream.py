"""Streams one request through the quick start, then runs several as a batch."""

import uvloop

from omnistage import OmniError, Orchestrator, Progress, TextDelta


async def main() -> None:
    async with Orchestrator("quickstart") as omni:
        async with omni.stream("a lighthouse under the stars", seed=7) as events:
            async for event in events:
                match event:
                    case TextDelta(text):
                        print(text, end="", flush=True)
                    case Progress(step, total, stage):
                        print(f"\n{stage}: step {step} of {total}", end="")

        pictures = []
        ideas = (f"a forest at {time}" for time in ("dawn", "noon", "sunset", "night"))
        async with omni.generate_many(ideas) as outcomes:
            async for _, outcome in outcomes:
                if isinstance(outcome, OmniError):
                    raise outcome
                pictures += outcome["painter"].images
        print(f"\n{len(pictures)} pictures")


uvloop.run(main())
