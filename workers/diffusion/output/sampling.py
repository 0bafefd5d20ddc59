"""What one scheduler step says about its sample: the clean guess, and its likelihood."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from ....transport.errors import InvalidRequest
from ..calls import subclass


def is_plain_flow(scheduler: Any) -> bool:
    """Euler steps along a velocity, from noise at sigma 1 to data at 0."""
    euler = isinstance(scheduler, FlowMatchEulerDiscreteScheduler)
    return euler and not scheduler.config.invert_sigmas


def after_each_step(own: Any, change: Callable[[dict[str, Any], Any], Any]) -> None:
    """`change` gets the arguments and the output of each of this scheduler's steps, and returns the
    output. A copy that the pipeline makes of the scheduler, for sound say, is left alone."""
    stock = type(own)
    signature = inspect.signature(stock.step)

    @functools.wraps(stock.step)
    def step(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        output = stock.step(scheduler, *args, **kwargs)
        if scheduler is not own:
            return output
        return change(signature.bind(scheduler, *args, **kwargs).arguments, output)

    own.__class__ = subclass(stock, step=step)


def with_sample(output: Any, sample: Tensor) -> Any:
    """A scheduler's output, with another sample for the next step."""
    if isinstance(output, tuple):
        return sample, *output[1:]
    output.prev_sample = sample
    return output


@dataclass
class Step:
    timestep: Any
    before: Tensor
    after: Tensor
    prediction: Any  # the model's; dropped once a later step exists, as `clean` is
    clean: Any  # the scheduler's own guess at the finished sample, if it gives one
    sigmas: Tensor | None = None  # before and after, in flow matching
    log_prob: Tensor | None = None

    @classmethod
    def of(cls, scheduler: Any, given: dict[str, Any], output: Any) -> Self:
        """From the arguments and the output of a step that has just been taken."""
        after, *rest = output if isinstance(output, tuple) else output.to_tuple()
        step = cls(
            given["timestep"], given["sample"], after, given["model_output"], next(iter(rest), None)
        )
        if is_plain_flow(scheduler) and given.get("per_token_timesteps") is None:
            step.sigmas = scheduler.sigmas[scheduler.step_index - 1 : scheduler.step_index + 1]
        return step

    def guess(self, scheduler: Any) -> Tensor:
        """The finished sample as the model sees it now, which shows far more than a noisy one."""
        kind, sample = scheduler.config.get("prediction_type"), self.before
        if isinstance(self.clean, Tensor) and self.clean.shape == sample.shape:
            clean = self.clean
        elif self.sigmas is not None:
            clean = sample - self.sigmas[0] * self.prediction
        elif self.prediction.shape != sample.shape:
            clean = self.after
        elif kind == "flow_prediction":
            clean = sample - scheduler.sigmas[scheduler.step_index - 1] * self.prediction
        elif kind in ("epsilon", "v_prediction") and hasattr(scheduler, "alphas_cumprod"):
            signal = float(scheduler.alphas_cumprod[int(self.timestep)]) ** 0.5
            noise = math.sqrt(1 - signal**2) * self.prediction
            clean = (sample - noise) / signal if kind == "epsilon" else signal * sample - noise
        else:
            clean = self.after
        return clean.to(self.after.dtype)

    def resample(self, scheduler: Any, level: float, generator: torch.Generator) -> None:
        """Takes the step again along an SDE with the same marginals as the flow, whose noise at
        sigma is `level * sqrt(sigma / (1 - sigma))`, as in Flow-GRPO."""
        if self.sigmas is None:
            raise InvalidRequest("sde_noise_level: this call gives each token its own timestep")
        sigma, following = self.sigmas
        sample, velocity = self.before.float(), self.prediction.float()
        # At sigma 1 that noise is infinite, so the schedule's second sigma stands in.
        variance = level**2 * sigma / (1 - torch.where(sigma < 1, sigma, scheduler.sigmas[1]))
        drift = velocity + variance / (2 * sigma) * (sample + (1 - sigma) * velocity)
        mean = sample + (following - sigma) * drift
        deviation = (variance * (sigma - following)).sqrt()
        noise = torch.randn(sample.shape, generator=generator).to(sample.device)
        self.after = (mean + deviation * noise).to(self.after.dtype)
        self._score(mean, deviation)

    def score_renoising(self) -> None:
        """For the scheduler's own `stochastic_sampling`, which puts new noise on the guess."""
        if self.sigmas is not None:
            sigma, following = self.sigmas
            clean = self.before.float() - sigma * self.prediction.float()
            self._score((1 - following) * clean, following)

    def _score(self, mean: Tensor, deviation: Tensor) -> None:
        """The mean over elements of the log-density; 0 for a step that adds no noise."""
        distance = ((self.after.float() - mean) / deviation).square().flatten(1).mean(1)
        density = -(distance + math.log(2 * math.pi)) / 2 - deviation.log()
        self.log_prob = torch.where(deviation > 0, density, 0)
