"""Serves the embedded painter inline, as the stage `p`."""

from tests.support import PAINTER
from tests.support.diffusion import SMALL, serve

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


def painter(model=PAINTER, **options):
    return serve(model, **{"defaults": SMALL, "rows_per_step": 4, "inline": True} | options)


def picture(omni, **params):
    return omni.generate("dawn sky over sea", seed=1, params={"p": params})["p"].images[0]
