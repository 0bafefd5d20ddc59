"""Decodes any latents as the pipeline would, without knowing how it packs or scales them.

The pipeline's call runs again. Its encoders and denoisers are answered from a tape of the original
run's outputs, and its scheduler returns the given latents at every step."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..merge import SharedModel
from ..pipeline import media
from ..run import Run
from .sampling import after_each_step, with_sample

_SMALL_LATENT_SIDE = 32


class RecordedRun(Run):
    """A run that keeps its encoders' and denoisers' outputs, so that it can `decode` cheaply."""

    def prepare(self, arguments: dict[str, Any]) -> Any:
        # Encoders' outputs are keyed by the number of the call, and denoisers' by their rows.
        self.tape: dict[Hashable, Any] = {}
        self._encoder_calls = itertools.count()
        return super().prepare(arguments)

    def component(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super().component(model, args, kwargs)
        if model.part != "decoder":
            self.tape[model, next(self._encoder_calls)] = output
        return output

    def forward(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super().forward(model, args, kwargs)
        self.tape[model, model.call(args, kwargs).rows] = output
        return output

    def decode(self, latents: Tensor, *, small: bool = False, **changes: Any) -> list[Any]:
        """Return what the call would have made, had it ended with these latents.

        `small` decodes a fraction of the pixels, and only a video's first frame. `changes` replace
        arguments of the call."""
        states = {each: each.get_state() for each in self.pipeline.global_generators}
        given = self.arguments | changes
        for arguments in (self.pipeline.with_few_steps(given, 2), given):
            replay = _Replay(self, arguments, latents, small)
            replay.advance()
            if replay.failure is None:  # Two steps may not suit, say, a given list of sigmas.
                break
        for generator, state in states.items():
            generator.set_state(state)
        if replay.failure:
            raise replay.failure
        return next(iter(media(replay.result).values()), [])


class _Replay(Run):
    """Runs a recorded call again, straight through, to decode `latents`."""

    def __init__(self, run: RecordedRun, arguments: Any, latents: Tensor, small: bool) -> None:
        super().__init__(run.pipeline, arguments, run.seed, run.timings)
        self.parks = False
        self.lora, self.cache_salt = run.lora, run.cache_salt
        self._tape, self._latents, self._small = run.tape, latents, small
        self._encoder_calls = itertools.count()

    def prepare(self, arguments: dict[str, Any]) -> Any:
        pipe = super().prepare(arguments)
        after_each_step(pipe.scheduler, lambda _, out: with_sample(out, self._latents.clone()))
        return pipe

    def component(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if model.part != "decoder":
            if (key := (model, next(self._encoder_calls))) in self._tape:
                return self._tape[key]
        elif self._small and args and args[0].ndim in (4, 5):
            args = _shrunk(args[0]), *args[1:]
        return super().component(model, args, kwargs)

    def forward(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (key := (model, model.call(args, kwargs).rows)) not in self._tape:
            self._tape[key] = model.forward(*args, **kwargs)  # Only its shape matters.
        return self._tape[key]


def _shrunk(latents: Tensor) -> Tensor:
    """Scale a picture's latents down at least twofold, or those of a video's first frame."""
    if latents.ndim == 5:
        return _shrunk(latents[:, :, 0]).unsqueeze(2)
    factor = max(2, max(latents.shape[-2:]) / _SMALL_LATENT_SIDE)
    height, width = (math.ceil(side / factor) for side in latents.shape[-2:])
    return adaptive_avg_pool2d(latents, (height, width))
