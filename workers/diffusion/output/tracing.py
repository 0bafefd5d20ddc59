"""Records a run's scheduler steps, for previews, latents, trajectories and stochastic sampling."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from msgspec import structs
from PIL import Image

from ....stages.types.diffusion import OwnParams
from ....transport.errors import InvalidRequest, StageError
from ..components import has_usual_step
from ..pipeline import Pipeline
from ..timings import Timings
from .preview_decode import RecordedRun
from .sampling import Step, after_each_step, is_plain_flow, with_sample

PREVIEW_PIXELS = 256
_TRACED = ("preview_every", "return_", "sde_noise_level")


def needs_tracing(pipeline: Pipeline, scheduler: Any, wanted: OwnParams) -> bool:
    """Return whether a request needs a `TracedRun`. Refuse what this pipeline cannot give."""
    asked = [name for name, on in structs.asdict(wanted).items() if on and name.startswith(_TRACED)]
    if asked and not has_usual_step(scheduler):
        raise InvalidRequest(f"{asked[0]}: this pipeline has no scheduler with the usual `step`")
    if wanted.preview_every and pipeline.makes == "audio":
        raise InvalidRequest("preview_every: this pipeline makes audio, which has no preview")
    if wanted.sde_noise_level and not is_plain_flow(scheduler):
        raise InvalidRequest(
            "sde_noise_level: needs a flow-matching model with FlowMatchEulerDiscreteScheduler, "
            f"and this request has {type(scheduler).__name__}"
        )
    return bool(asked)


class TracedRun(RecordedRun):
    """A run that keeps its latest scheduler step, or all of them if a trajectory is wanted."""

    def __init__(
        self, pipeline: Pipeline, arguments: Any, seed: int, timings: Timings, wanted: OwnParams
    ) -> None:
        super().__init__(pipeline, arguments, seed, timings)
        self._wanted = wanted
        self._keeps_all = wanted.return_trajectory_latents or wanted.return_trajectory_decoded
        self._steps: list[Step] = []

    def prepare(self, arguments: dict[str, Any]) -> Any:
        pipe = super().prepare(arguments)
        after_each_step(pipe.scheduler, partial(self._record_step, pipe.scheduler))
        return pipe

    def _record_step(self, scheduler: Any, given: dict[str, Any], output: Any) -> Any:
        """Keep a scheduler step. Return its output, with SDE noise if the request asks for it."""
        step = Step(scheduler, given, output)
        if level := self._wanted.sde_noise_level:
            step.resample(level, self.generator)
            output = with_sample(output, step.after)
        elif self._keeps_all and scheduler.config.get("stochastic_sampling"):
            step.score_renoising()
        if self._steps:  # Only a preview needs these, and it shows the latest step.
            self._steps[-1].prediction = self._steps[-1].clean = None
        if not self._keeps_all:
            self._steps.clear()
        self._steps.append(step)
        return output

    def previews(self) -> list[Image.Image]:
        """Decode the model's present prediction of each picture, or of each video's first frame."""
        if not self._steps:
            return []
        made = self.decode(self._steps[-1].predict_clean(), small=True, output_type="pil")
        images: list[Image.Image] = [each[0] if isinstance(each, list) else each for each in made]
        for image in images:
            image.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS))
        return images

    def outputs(self) -> dict[str, list[Any]]:
        """Return the finished run's `latents` and `trajectories`, as far as they are wanted."""
        if not self._steps and (self._wanted.return_latents or self._keeps_all):
            raise StageError("the pipeline made no call to its scheduler's step")
        outputs = {}
        if self._wanted.return_latents:
            outputs["latents"] = [*(last := self._steps[-1].after)]
            if self.pipeline.has_decoder:
                with suppress(ValueError):  # Some modular pipelines have no such `output_type`.
                    outputs["latents"] = self.decode(last, output_type="latent")
        if self._keeps_all:
            outputs["trajectories"] = self._trajectories(self._steps)
        return outputs

    def _trajectories(self, steps: list[Step]) -> list[dict[str, Any]]:
        """Return one trajectory for each row of the latents."""
        latents = torch.stack([*(step.before for step in steps), steps[-1].after], dim=1)
        shared = {"timesteps": torch.stack([torch.as_tensor(step.timestep) for step in steps])}
        if steps[-1].sigmas is not None:
            before = [step.sigmas[0] for step in steps if step.sigmas is not None]
            shared["sigmas"] = torch.stack([*before, steps[-1].sigmas[1]])
        rows: dict[str, Any] = {"latents": latents}
        if scores := [step.log_prob for step in steps if step.log_prob is not None]:
            rows["log_probs"] = torch.stack(scores, dim=1)
        if self._wanted.return_trajectory_decoded:
            frames = [self.decode(each) for each in latents.unbind(1)]
            rows["decoded"] = [list(row) for row in zip(*frames, strict=True)]
        return [shared | {k: v[row] for k, v in rows.items()} for row in range(len(latents))]
