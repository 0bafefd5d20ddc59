"""Serves each family, and describes it as a row of the table in docs/reference/diffusion.md."""

import diffusers

from omnistage import Progress
from tests.support import together
from tests.support.diffusion import saved_family, serve

from . import FAMILIES, TOLERANCE, gap

HEADING = (
    "| Family | Pipeline class | Inputs tested | Output | Mode | Shared a step, of 4 requests |\n"
    "|---|---|---|---|---|---|"
)


def stretched(family, i, factor):
    steps = family.request(i).params["p"]["num_inference_steps"]
    return family.request(i, num_inference_steps=factor * steps)


def alone(omni, family, stretch):
    request = family.request(0)
    return [(request, *together(omni, [request]))]


def batched(omni, family, stretch):
    requests = [stretched(family, i, stretch) for i in range(4)]
    return list(zip(requests, together(omni, requests), strict=True))


def joining_late(omni, family, stretch):
    long, late = stretched(family, 0, 2 * stretch), family.request(1)
    with omni.stream(long.inputs, seed=long.seed, params=long.params) as events:
        next(event for event in events if isinstance(event, Progress))
        (joined,) = together(omni, [late])
        *_, result = events
    return [(long, result), (late, joined)]


def play(scene, omni, family, batch):
    """On a busy machine one request can end before the next arrives, so a scene that did not
    reach its batch is played again with more steps. Returns every attempt's requests with their
    results, and the last attempt's batch sizes."""
    served = []
    for stretch in (1, 4, 16):
        attempt = scene(omni, family, stretch)
        for _, outcome in attempt:
            if isinstance(outcome, Exception):
                raise outcome
        served += attempt
        sizes = [result.stats["p"].largest_batch for _, result in attempt]
        if min(sizes) >= batch:
            break
    return served, sizes


def swept(name, *, inline=True):
    """Serve a family, require that every output equals stock's, and return its row of the table."""
    family, folder = FAMILIES[name], saved_family(name)
    served, sizes = {}, {}
    with serve(folder, defaults=family.defaults, rows_per_step=12, inline=inline) as omni:
        for scene, count in ((alone, 1), (batched, 4), (joining_late, 2)):
            served[scene], sizes[scene] = play(scene, omni, family, count)
        (replica,) = omni.health()["p"]  # last: one that needs an image decides at a request

    stock = getattr(diffusers, family.pipeline).from_pretrained(folder)
    if isinstance(stock, diffusers.ModularPipeline):
        stock.load_components()
    stock.set_progress_bar_config(disable=True)
    for scene, pairs in served.items():
        for request, result in pairs:
            (made,) = getattr(result["p"], family.output)
            assert gap(made, family.stock(stock, request)) <= TOLERANCE, (scene, request.params)
    assert sizes[joining_late] == [2 if replica.mode == "merged" else 1] * 2, replica.reason

    inputs = [
        f"`{name}` (several)" if isinstance(value, list) else f"`{name}`"
        for name, value in family.request(0).inputs.items()
    ]
    cells = family.title, f"`{family.pipeline}`", ", ".join(inputs) or "none", family.output
    return f"| {' | '.join(cells)} | {replica.mode} | {min(sizes[batched])} |"
