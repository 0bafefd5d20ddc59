"""Token-to-wave turns speech codes into sound. Its stock forward pauses at each inner forward."""

from functools import partial

import torch
from transformers import Qwen2_5OmniToken2WavModel

from omnistage import Audio, InvalidRequest, Progress
from omnistage.plugin import Job, Limits, Need, Turns, require_finite

from . import Token2WavOptions, Token2WavRequest
from .engine import SubmodelEngine

SAMPLE_RATE = 24_000  # The checkpoint does not state it.


class _Model(Qwen2_5OmniToken2WavModel):  # type: ignore[misc]
    """The stock model, loaded from a checkpoint that holds the other submodels too."""

    _keys_to_ignore_on_load_unexpected = [r"^thinker\.", r"^talker\."]


class Token2Wav(SubmodelEngine[Turns]):
    """Interleaves requests, one forward of the denoiser or the vocoder in each step."""

    mode = "interleaved"

    def __init__(self, options: Token2WavOptions, threads: int) -> None:
        super().__init__(options, threads)
        model = self.load(_Model, "token2wav", key_mapping={r"^token2wav\.": ""})
        Turns.pause_before(model.code2wav_dit_model, model.code2wav_bigvgan_model)
        self.limits = Limits(options.max_batch_size)

    def open(self, job: Job[Turns]) -> None:
        request = self.options.parse(job.params | job.inputs)
        speaker, config = self.speaker(request.speaker), self.model.config.dit_config
        if (highest := max(request.codes, default=0)) > config.num_embeds:
            raise InvalidRequest(f"codes: {highest} is over the highest code, {config.num_embeds}")
        if len(request.codes) > (most := config.max_position_embeddings // config.repeats):
            raise InvalidRequest(f"codes: there are {len(request.codes)}, and it takes {most}")
        settings = ("num_steps", "guidance_scale", "sway_coefficient")
        job.settled_params = {name: getattr(request, name) for name in settings}
        call = partial(
            self.model,
            torch.tensor([request.codes], device=self.device),
            conditioning=speaker["cond"].to(self.device).float().expand(1, -1),
            reference_mel=speaker["ref_mel"].to(self.device).float().expand(1, -1, -1),
            **job.settled_params,
        )
        silence = partial(torch.zeros, 0)  # A talker may end at once, and the model needs a code.
        job.state = Turns(call if request.codes else silence, _generator(request), self.device)
        job.need = Need(steps_left=_total_forwards(job))

    def step(self, jobs: list[Job[Turns]]) -> None:
        (job,) = jobs
        turns, total = job.state, _total_forwards(job)
        if turns.advance():
            require_finite(turns.result, "the sound")
            job.output = {"audio": Audio(turns.result.reshape(-1), SAMPLE_RATE)}
        if job.outlet and turns.forwards:
            job.outlet.emit(Progress(turns.forwards, total))
        job.need = Need(steps_left=total - turns.forwards)

    def close(self, job: Job[Turns]) -> None:
        job.state.cancel()


def _total_forwards(job: Job[Turns]) -> int:
    """Count four forwards of the solver between each two time points, and one of the vocoder."""
    return 4 * (int(job.settled_params["num_steps"]) - 1) + 1


def _generator(request: Token2WavRequest) -> torch.Generator:
    """Return a generator from the request's seed, or else from the talker's last state."""
    if request.seed is not None:
        return torch.Generator().manual_seed(request.seed)
    if request.random_state is None:
        raise InvalidRequest("missing 'random_state' or 'seed'")
    try:
        state = torch.frombuffer(bytearray(request.random_state), dtype=torch.uint8)
        return torch.Generator().set_state(state)
    except (RuntimeError, ValueError):
        raise InvalidRequest("random_state: expected a talker's") from None
