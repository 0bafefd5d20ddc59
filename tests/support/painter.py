"""Serves the embedded painter inline, as the stage `p`."""

import pytest

from tests.support import PAINTER
from tests.support.diffusion import SMALL, serve, without_coder_trial

PAINTING = {
    "type": "diffusion",
    "model": str(PAINTER),
    "device": "cpu",
    "defaults": SMALL,
    "rows_per_step": 4,
    "inline": True,
}
# For claims that are not about batching. The warm-up's trial is most of a stage's start.
UNBATCHED = {"max_batch_size": 1, "rows_per_step": None}


@pytest.fixture(autouse=True)
def short_warm_up():
    """Skips the trial of merging encoders and decoders, in a folder whose conftest imports it.

    A stage that a module's tests share starts before this fixture, and so warms up in full."""
    with without_coder_trial():
        yield


def painter(model=PAINTER, **options):
    return serve(model, **{"defaults": SMALL, "rows_per_step": 4, "inline": True} | options)


def picture(omni, **params):
    return omni.generate("dawn sky over sea", seed=1, params={"p": params})["p"].images[0]
