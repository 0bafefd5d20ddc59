"""Every family in the table is served as its stock pipeline runs, and its steps merge."""

import dataclasses

import pytest
from msgspec.structs import replace

from tests.families import FAMILIES, TOLERANCE, gap, masked_image, one_image
from tests.families.sweep import batched, play, swept
from tests.support import ROOT
from tests.support.diffusion import serve

pytestmark = pytest.mark.usefixtures("small_edits")
# A process takes seconds to start, so only one family for each kind of output gets one.
IN_A_PROCESS = {"sd-inpaint", "wan-two", "stable-audio"}


def documented():
    lines = (
        (ROOT / "docs/reference/diffusion.md")
        .read_text()
        .partition("## Tested families")[2]
        .splitlines()
    )
    return [line for line in lines if line.startswith("|") and "`" in line]


@pytest.mark.system
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_equals_stock_alone_batched_and_joining_late(name):
    row = swept(name, inline=name not in IN_A_PROCESS)
    assert row in documented(), "`python -m tests.families` prints the table"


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


def test_the_documented_families_are_the_tested_ones():
    titles = [line.split(" | ")[0].removeprefix("| ") for line in documented()]
    assert titles == [family.title for family in FAMILIES.values()]
