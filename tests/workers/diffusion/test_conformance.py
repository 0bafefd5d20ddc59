"""Every family in the table is served as its stock pipeline runs, and its steps merge."""

import dataclasses

import pytest
from diffusers import DiffusionPipeline
from msgspec.structs import replace

from omnistage import Progress
from tests.families import FAMILIES, TOLERANCE, gap, masked_image, one_image, support_table
from tests.support import ROOT, together
from tests.support.diffusion import saved_family, serve

pytestmark = pytest.mark.usefixtures("small_edits")
# A process takes seconds to start, so only one family for each kind of output gets one.
IN_A_PROCESS = {"sd-inpaint", "wan-two", "stable-audio"}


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


@pytest.mark.system
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_equals_stock_alone_batched_and_joining_late(name):
    family, folder = FAMILIES[name], saved_family(name)
    inline = name not in IN_A_PROCESS
    served, sizes, expected = {}, {}, {}
    with serve(folder, defaults=family.defaults, rows_per_step=8, inline=inline) as omni:
        for scene, count in ((alone, 1), (batched, 4), (joining_late, 2)):
            title, batch = scene.__name__, count if family.mode == "merged" else 1
            served[title], sizes[title] = play(scene, omni, family, batch)
            expected[title] = [batch] * count
        (replica,) = omni.health()["p"]  # last: one that needs an image decides at a request

    stock = DiffusionPipeline.from_pretrained(folder)
    stock.set_progress_bar_config(disable=True)
    for title, pairs in served.items():
        for request, result in pairs:
            (made,) = getattr(result["p"], family.output)
            assert gap(made, family.stock(stock, request)) <= TOLERANCE, (title, request.params)
    assert replica.mode == family.mode, replica.reason
    assert sizes == expected


@pytest.mark.system
@pytest.mark.parametrize("name", FAMILIES)
def test_a_mix_up_between_requests_would_show(name):
    """Giving a request any one value of another's moves its output far beyond the tolerance."""
    family = FAMILIES[name]
    pipe, own, other = family.build(), family.request(1), family.request(3)
    mixed = {"seed": replace(own, seed=other.seed)}
    for key, value in other.params["p"].items():
        mixed[key] = family.request(1, **{key: value})
    for key in other.inputs:
        # Embeddings and their mask are of one length, so they move together.
        moved = {k: v for k, v in other.inputs.items() if k in (key, f"{key}_mask")}
        if not key.endswith("embeds_mask"):
            mixed[key] = replace(own, inputs=own.inputs | moved)
    made = family.stock(pipe, own)
    gaps = {key: gap(made, family.stock(pipe, request)) for key, request in mixed.items()}
    assert min(gaps.values()) > 8 * TOLERANCE, gaps


@pytest.mark.system
@pytest.mark.parametrize(
    ("like", "changes"),
    [
        ("flux", {"pipeline": "FluxInpaintPipeline", "images": masked_image}),
        ("sdxl", {"pipeline": "StableDiffusionXLImg2ImgPipeline", "images": one_image}),
        ("pixart", {"pipeline": "PixArtAlphaPipeline"}),
    ],
)
def test_a_pipeline_outside_the_table_merges_too(like, changes, tmp_path):
    family = dataclasses.replace(FAMILIES[like], **changes)
    stock = family.build()
    stock.save_pretrained(tmp_path)
    with serve(tmp_path, defaults=family.defaults, rows_per_step=8, inline=True) as omni:
        served, sizes = play(batched, omni, family, 2)
    assert min(sizes) >= 2
    for request, result in served:
        assert gap(result["p"].images[0], family.stock(stock, request)) <= TOLERANCE


def test_the_documented_table_is_the_tested_one():
    lines = (ROOT / "docs/diffusion.md").read_text().partition("## Tested families")[2].splitlines()
    documented = "\n".join(line for line in lines if line.startswith("|"))
    assert documented == support_table(), "`python -m tests.families` prints the table"
