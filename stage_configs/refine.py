"""The loop of `refine`."""

import asyncio
from typing import Any

from omnistage import DiffusionOutput, InvalidRequest, StageHandle, TaskOutput


async def refine(
    prompt: str,
    painter: StageHandle[DiffusionOutput],
    judge: StageHandle[TaskOutput],
    threshold: float = 0.05,
    tries: int = 6,
) -> dict[str, Any]:
    """Return the first picture whose score reaches `threshold`, or else the best of `tries`.

    Each call gets a new seed. The picture's `seed` and `steps` paint it again."""
    if tries < 1:
        raise InvalidRequest("tries: expected at least 1")
    attempts: list[dict[str, Any]] = []
    for steps in range(2, 2 + tries):
        painted = await painter(prompt=prompt, num_inference_steps=steps)
        judged = (judge(image=image, candidate_labels=[prompt]) for image in painted.images)
        verdicts = await asyncio.gather(*judged)  # With `n`, the painter makes several at a try.
        for image, seed, verdict in zip(painted.images, painted.seeds, verdicts, strict=True):
            attempts.append({"image": image, "seed": seed, "steps": steps, "score": verdict.score})
        best = max(attempts, key=lambda attempt: attempt["score"])
        if best["score"] >= threshold:
            break
    scores = [attempt["score"] for attempt in attempts]
    return best | {"passed": best["score"] >= threshold, "scores": scores}
