"""A run that watches its scheduler: for previews, latents, trajectories and stochastic sampling."""

from collections.abc import Hashable
from typing import Any

import torch
from msgspec import structs
from PIL import Image
from torch import Tensor

from ....stages.types.diffusion import Wishes
from ....transport.errors import InvalidRequest, StageError
from ..merge import Denoiser
from ..pipeline import Pipeline, media
from ..run import Run
from ..timings import Timings
from . import sampling
from .preview_decode import Replay

PREVIEW_PIXELS = 256


def needs_tracing(pipeline: Pipeline, wishes: Wishes) -> bool:
    """Raises InvalidRequest for a wish that this pipeline cannot meet."""
    untraced = ("seed", "n", "fps", "lora")
    asked = [k for k, v in structs.asdict(wishes).items() if v and k not in untraced]
    if not asked:
        return False
    scheduler = pipeline.scheduler
    if not pipeline.has_usual_step:
        raise InvalidRequest(f"{asked[0]}: this pipeline has no scheduler with the usual `step`")
    if wishes.preview_every and pipeline.makes == "audio":
        raise InvalidRequest("preview_every: this pipeline makes audio, which has no preview")
    if wishes.sde_noise_level and not sampling.is_plain_flow(scheduler):
        raise InvalidRequest(
            "sde_noise_level: needs a flow-matching model with FlowMatchEulerDiscreteScheduler, "
            f"and this stage has {type(scheduler).__name__}"
        )
    return True


class TracedRun(Run):
    def __init__(
        self,
        pipeline: Pipeline,
        arguments: dict[str, Any],
        seed: int,
        ledger: Timings,
        wish: Wishes,
    ) -> None:
        super().__init__(pipeline, arguments, seed, ledger)
        self._wishes = wish
        self._keeps_all = wish.return_trajectory_latents or wish.return_trajectory_decoded
        self._scheduler: Any = None
        self._steps: list[sampling.Step] = []
        self._tape: dict[Hashable, Any] = {}  # what a replay need not compute again
        self._encodings = 0

    def prepare(self) -> Any:
        pipe = super().prepare()
        self._scheduler = pipe.scheduler
        sampling.after_each_step(pipe.scheduler, self._note)
        return pipe

    def _note(self, given: dict[str, Any], output: Any) -> Any:
        step = sampling.Step.of(self._scheduler, given, output)
        if level := self._wishes.sde_noise_level:
            step.resample(self._scheduler, level, self.generator)
            output = sampling.with_sample(output, step.after)
        elif self._keeps_all and self._scheduler.config.get("stochastic_sampling"):
            step.score_renoising()
        if self._steps:
            self._steps[-1].prediction = self._steps[-1].clean = None
        if not self._keeps_all:
            self._steps.clear()
        self._steps.append(step)
        return output

    def component(self, coder: Denoiser, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super().component(coder, args, kwargs)
        if coder.part != "decoder":
            self._tape[coder, self._encodings] = output
            self._encodings += 1
        return output

    def forward(self, denoiser: Denoiser, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super().forward(denoiser, args, kwargs)
        self._tape[denoiser, denoiser.rows(args, kwargs)] = output
        return output

    def _shown(self, latents: Tensor, *, small: bool = False, **changes: Any) -> list[Any]:
        """What the call would have returned, had it ended with these latents."""
        made = media(Replay.of(self, self._tape, latents, small, changes))
        return next(iter(made.values()), [])

    def previews(self) -> list[Image.Image]:
        """The model's present guess at each picture, or at each video's first frame."""
        if not self._steps:
            return []
        guess = self._steps[-1].guess(self._scheduler)
        made = self._shown(guess, small=True, output_type="pil")
        images: list[Image.Image] = [each[0] if isinstance(each, list) else each for each in made]
        for image in images:
            image.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS))
        return images

    def latents(self) -> list[Any]:
        last = self._last_step().after
        return self._shown(last, output_type="latent") if self.pipeline.has_decoder else [*last]

    def trajectories(self) -> list[dict[str, Any]]:
        """One for each row of the latents."""
        last, steps = self._last_step(), self._steps
        latents = torch.stack([*(step.before for step in steps), last.after], dim=1)
        shared = {"timesteps": torch.stack([torch.as_tensor(step.timestep) for step in steps])}
        if last.sigmas is not None:
            pairs = [step.sigmas for step in steps if step.sigmas is not None]
            shared["sigmas"] = torch.stack([*(pair[0] for pair in pairs), last.sigmas[1]])
        rows: dict[str, Any] = {"latents": latents}
        if scores := [step.log_prob for step in steps if step.log_prob is not None]:
            rows["log_probs"] = torch.stack(scores, dim=1)
        if self._wishes.return_trajectory_decoded:
            frames = [self._shown(each) for each in latents.unbind(1)]
            rows["decoded"] = [list(row) for row in zip(*frames, strict=True)]
        return [shared | {k: v[row] for k, v in rows.items()} for row in range(len(latents))]

    def _last_step(self) -> sampling.Step:
        if not self._steps:
            raise StageError("the pipeline made no call to its scheduler's step")
        return self._steps[-1]
