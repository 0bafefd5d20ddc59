"""`vae`: the ranks share out the tiles of a stock `tiled_decode`.

It runs twice. The first time, a rank decodes its own tiles, and stops where blending would start.
The second time, the decoder's calls are answered with what all ranks made."""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from ....transport.errors import ConfigError, StageError
from ...ranks.process_group import ProcessGroup

log = logging.getLogger(__name__)


class _Blending(Exception):
    pass


def spread_tiles(vae: Any, team: ProcessGroup, ranks: int) -> None:
    blends = [name for name in dir(type(vae)) if name.lstrip("_").startswith("blend")]
    if not (blends and hasattr(vae, "tiled_decode") and hasattr(vae, "decoder")):
        lacking = f"{type(vae).__name__} has no tiled decoder" if vae else "this model has no VAE"
        raise ConfigError(f"parallel.vae: {lacking}")
    if not vae.use_tiling:
        vae.enable_tiling()
    vae.tiled_decode = functools.partial(_Tiles(vae, blends, team, ranks).decode, vae.tiled_decode)


class _Tiles:
    def __init__(self, vae: Any, blends: list[str], team: ProcessGroup, ranks: int) -> None:
        self._vae, self._blends, self._team, self._ranks = vae, blends, team, ranks
        self._more: int | None = None  # what the decoder returns after its tile, once that is known

    def decode(self, stock: Callable[..., Any], z: Tensor, *args: Any, **kwargs: Any) -> Any:
        team, decoder = self._team, self._vae.decoder
        forward = decoder.forward
        owners: list[int] = []  # of each call
        own: list[Tensor] = []
        held: list[Any] = []
        tile = -1

        def first_time(given: Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal held, tile
            # A video's tile takes several calls, which hand on a cache of its last frames.
            caches = [x for x in (*args, *kwargs.values()) if isinstance(x, list | dict)]
            tile += not any(cache is other for cache in caches for other in held)
            owners.append(tile % self._ranks)
            if owners[-1] == team.rank or self._more is None:
                output = forward(given, *args, **kwargs)
                made, *more = output if isinstance(output, tuple) else [output]
                self._more = len(more)
                own.extend([made] * (owners[-1] == team.rank))
            if owners[-1] != team.rank:
                output = self._output(given)
            held = caches + list(output[1:] if isinstance(output, tuple) else ())
            return output

        def stop(*_: Any, **__: Any) -> None:
            raise _Blending

        failure = None
        try:
            with (
                _set(decoder, forward=first_time),
                _set(self._vae, **dict.fromkeys(self._blends, stop)),
                suppress(_Blending),
            ):
                stock(z, *args, **kwargs)
        except Exception as error:
            failure = error
        try:
            team.raise_any(failure)
        except StageError as error:  # it may do more with a tile than keep it for blending
            log.warning("each rank decodes all tiles; sharing them raised %s", error)
            return stock(z, *args, **kwargs)
        made = [deque(team.share_tensors(own, rank, z.device)) for rank in range(self._ranks)]
        answers = deque(made[owner].popleft() for owner in owners)

        def second_time(*args: Any, **kwargs: Any) -> Any:
            return self._output(answers.popleft()) if answers else forward(*args, **kwargs)

        with _set(decoder, forward=second_time):
            return stock(z, *args, **kwargs)

    def _output(self, tile: Tensor) -> Any:
        return (tile, *({} for _ in range(self._more))) if self._more else tile


@contextmanager
def _set(module: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(module)[name] for name in attributes if name in vars(module)}
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(before)
