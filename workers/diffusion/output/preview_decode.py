"""Decodes any latents as the pipeline would, with no knowledge of how it packs or scales them:
the call runs again, with its encoders and denoisers answered from a tape and a scheduler that
returns those latents."""

import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..merge import Denoiser
from ..run import Run
from .sampling import after_each_step, with_sample

_SMALL_LATENT_SIDE = 32


class Replay(Run):
    @classmethod
    def of(
        cls, run: Run, tape: dict[Hashable, Any], latents: Tensor, small: bool, changes: Any
    ) -> Any:
        """The call's result. `small` decodes a fraction of the pixels, and one frame."""
        generators = run.pipeline.global_generators
        states = [generator.get_state() for generator in generators]
        given = run.arguments | changes
        for arguments in (run.pipeline.with_few_steps(given, 2), given):
            replay = cls(run, arguments, tape, latents, small)
            replay.advance()
            if replay.failure is None:  # few steps may not suit, say, a given list of sigmas
                break
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        if replay.failure:
            raise replay.failure
        return replay.result

    def __init__(
        self, run: Run, arguments: Any, tape: dict[Hashable, Any], latents: Tensor, small: bool
    ) -> None:
        super().__init__(run.pipeline, arguments, run.seed, run.ledger)
        self.parks = False
        self.lora, self.cache_salt = run.lora, run.cache_salt
        self._tape = tape
        self._latents = latents
        self._small = small
        self._encodings = 0

    def prepare(self) -> Any:
        pipe = super().prepare()
        after_each_step(pipe.scheduler, lambda _, out: with_sample(out, self._latents.clone()))
        return pipe

    def clean_up(self) -> None:
        if self.result is None:  # attention processors stay: the run itself may have swapped them
            self.pipeline.restore_dtypes()

    def component(self, coder: Denoiser, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if coder.part != "decoder":
            key = coder, self._encodings
            self._encodings += 1
            if key in self._tape:
                return self._tape[key]
        elif self._small and args and args[0].ndim in (4, 5):
            args = _shrunk(args[0]), *args[1:]
        return super().component(coder, args, kwargs)

    def forward(self, denoiser: Denoiser, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (key := (denoiser, denoiser.rows(args, kwargs))) not in self._tape:
            self._tape[key] = denoiser.forward(*args, **kwargs)  # only its shape matters
        return self._tape[key]


def _shrunk(latents: Tensor) -> Tensor:
    if latents.ndim == 5:
        return _shrunk(latents[:, :, 0]).unsqueeze(2)
    factor = max(2, max(latents.shape[-2:]) / _SMALL_LATENT_SIDE)
    height, width = (math.ceil(side / factor) for side in latents.shape[-2:])
    return adaptive_avg_pool2d(latents, (height, width))
