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


def painter(model=PAINTER, **options):
    return serve(model, **{"defaults": SMALL, "rows_per_step": 4, "inline": True} | options)


def picture(omni, **params):
    return omni.generate("dawn sky over sea", seed=1, params={"p": params})["p"].images[0]
