"""VAE parallelism (`vae`): the ranks divide the tiles of a stock `tiled_decode`.

The stock method runs twice. In the first pass a rank decodes its own tiles, and stops where the
blending would start. In the second pass the decoder's calls are answered with all ranks' tiles."""

import logging
from collections import deque
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor

from ....transport.errors import ConfigError, StageError
from ...ranks.process_group import world

log = logging.getLogger(__name__)


class _BlendingReached(Exception):
    """Ends the first pass."""


class TileSplit:
    """Replaces a VAE's `tiled_decode` with one that deals the tiles to the first `ranks` ranks."""

    def __init__(self, vae: Any, ranks: int) -> None:
        blends = [name for name in dir(type(vae)) if name.lstrip("_").startswith("blend")]
        if not (blends and hasattr(vae, "tiled_decode") and hasattr(vae, "decoder")):
            lack = f"{type(vae).__name__} has no tiled decoder" if vae else "this model has no VAE"
            raise ConfigError(f"parallel.vae: {lack}")
        if not vae.use_tiling:
            vae.enable_tiling()
        self._vae, self._ranks = vae, ranks
        self._stops: dict[str, Any] = dict.fromkeys(blends, _stop)
        self._extras: int | None = None  # How many caches the decoder returns after its tile.
        self._stock, vae.tiled_decode = vae.tiled_decode, self._decode

    def _decode(self, z: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Decode this rank's tiles, exchange them, and let the stock method blend them."""
        group, decoder, forward = world(), self._vae.decoder, self._vae.decoder.forward
        owners: list[int] = []  # The rank that owns each of the decoder's calls.
        own_tiles: list[Tensor] = []
        last_caches: list[Any] = []
        tile, failure = -1, None

        def first_pass(latents: Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal last_caches, tile
            # A video's tile takes several calls, which pass on a cache of its last frames.
            caches = [x for x in (*args, *kwargs.values()) if isinstance(x, list | dict)]
            tile += not any(cache is last for cache in caches for last in last_caches)
            owners.append(tile % self._ranks)
            if owners[-1] == group.rank or self._extras is None:
                output = forward(latents, *args, **kwargs)
                decoded, *extras = output if isinstance(output, tuple) else [output]
                self._extras = len(extras)
            if owners[-1] == group.rank:
                own_tiles.append(decoded)
            else:
                output = self._as_output(latents)
            last_caches = caches + list(output[1:] if isinstance(output, tuple) else ())
            return output

        try:
            stopping = patch.multiple(self._vae, **self._stops)
            with patch.object(decoder, "forward", first_pass), stopping, suppress(_BlendingReached):
                self._stock(z, *args, **kwargs)
        except Exception as error:
            failure = error
        try:
            group.raise_any(failure)
        except StageError as error:  # This VAE may do more with a tile than keep it for blending.
            log.warning("each rank decodes all tiles; sharing them raised %s", error)
            return self._stock(z, *args, **kwargs)
        sources = range(self._ranks)
        tiles = [iter(group.transfer(dist.broadcast, n, own_tiles, z.device)) for n in sources]
        answers = deque(next(tiles[owner]) for owner in owners)

        def second_pass(*args: Any, **kwargs: Any) -> Any:
            return self._as_output(answers.popleft()) if answers else forward(*args, **kwargs)

        with patch.object(decoder, "forward", second_pass):
            return self._stock(z, *args, **kwargs)

    def _as_output(self, tile: Tensor) -> Any:
        """Give a tile the form of the decoder's output, with empty caches."""
        return (tile, *({} for _ in range(self._extras))) if self._extras else tile


def _stop(*_: Any, **__: Any) -> None:
    raise _BlendingReached
