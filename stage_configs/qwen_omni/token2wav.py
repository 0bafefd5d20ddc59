"""Token-to-wave turns speech codes into sound. Its stock forward pauses at each inner forward."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omnistage import Audio, InvalidRequest, Progress
from omnistage.plugin import Generation, Job, Need, require_finite

from . import SubmodelOptions, Token2WavRequest
from .engine import SubmodelEngine

SAMPLE_RATE = 24_000  # The checkpoint does not state it.
_steps: ContextVar[Iterator[None] | None] = ContextVar("steps", default=None)  # Each call's own.


def _end_step(*_: object) -> None:
    if steps := _steps.get():
        next(steps)


class Vocoding(SubmodelEngine):
    """Interleaves requests, with one forward of the `stepped` modules in each step."""

    mode = "interleaved"
    stepped: tuple[str, ...]

    def __init__(self, options: SubmodelOptions, threads: int) -> None:
        super().__init__(options, threads)
        for name in self.stepped:
            module = self.model.get_submodule(name)
            module.register_forward_pre_hook(_end_step)

    def voice(self, job: Job[Generation], call: Callable[[], Tensor], steps: int) -> dict[str, Any]:
        """Return the output of `call`, which makes `steps` forwards. Without any, it is silence."""
        _steps.set(self._pauses(job, steps))
        wave = call() if steps else torch.zeros(0)  # A talker may end before its first code.
        require_finite(wave, "the sound")
        if steps:
            self.emit(job, Progress(steps, steps))
        return {"audio": Audio(wave.float().reshape(-1), SAMPLE_RATE)}

    def _pauses(self, job: Job[Generation], steps: int) -> Iterator[None]:
        for done in range(steps):
            if done:
                self.emit(job, Progress(done, steps))
            self.pause(Need(steps_left=steps - done))
            yield


class Token2Wav(Vocoding):
    """Calls the stock forward, which runs a denoiser and then a vocoder."""

    part = "token2wav"
    stepped = ("code2wav_dit_model", "code2wav_bigvgan_model")

    def run(self, job: Job[Generation]) -> dict[str, Any]:
        request = self.options.parse(job.params | job.inputs)
        speaker, config = self.speaker(request.speaker), self.model.config.dit_config
        if (highest := max(request.codes, default=0)) > config.num_embeds:
            raise InvalidRequest(f"codes: {highest} is over the highest code, {config.num_embeds}")
        if len(request.codes) > (most := config.max_position_embeddings // config.repeats):
            raise InvalidRequest(f"codes: there are {len(request.codes)}, and it takes {most}")
        if request.seed is None:
            self._continue_draws(request)
        settings = ("num_steps", "guidance_scale", "sway_coefficient")
        job.settled_params = {name: getattr(request, name) for name in settings}
        call = partial(
            self.model,
            torch.tensor([request.codes], device=self.device),
            conditioning=speaker["cond"].to(self.device).float().expand(1, -1),
            reference_mel=speaker["ref_mel"].to(self.device).float().expand(1, -1, -1),
            **job.settled_params,
        )
        # The solver makes four forwards between each two time points, and the vocoder one.
        return self.voice(job, call, 4 * (request.num_steps - 1) + 1 if request.codes else 0)

    def _continue_draws(self, request: Token2WavRequest) -> None:
        """Go on from the talker's last state on a CPU, and from its seed on an accelerator."""
        if request.random_state is None:
            raise InvalidRequest("missing 'random_state' or 'seed'")
        try:
            torch.set_rng_state(
                torch.frombuffer(bytearray(request.random_state), dtype=torch.uint8)
            )
        except (RuntimeError, ValueError):
            raise InvalidRequest("random_state: expected a talker's") from None
        for generator in self.generators[1:]:
            generator.manual_seed(torch.initial_seed())
