"""Lets a request choose its own scheduler and guiders, which diffusers sets for a whole pipeline.

Each run has its own copy of those components anyway. `build` turns a request's parameters into
components, which travel among its arguments until `take` puts them into the run's copy."""

import logging
from collections.abc import Collection
from typing import Any

import diffusers
from diffusers import SchedulerMixin
from diffusers.guiders.guider_utils import BaseGuidance

from ...transport.errors import ConfigError, InvalidRequest, unknown
from ..model.checks import check_keys
from .load.settings import new_scheduler

# These describe the model's training, and their size decides how much memory a scheduler takes.
_TRAINING = ("num_train_timesteps", "trained_betas")
# diffusers warns at each new guider that their API may change, which is no concern of a request's.
logging.getLogger(BaseGuidance.__module__).addFilter(lambda r: "experimental" not in r.getMessage())


class Choices:
    """`names` are the parameters that this adds to those that the pipeline takes already."""

    def __init__(self, pipe: Any, taken: Collection[str]) -> None:
        self._pipe = pipe
        parts = pipe.components.items()
        self.guiders = [n for n, part in parts if isinstance(part, BaseGuidance) and n not in taken]
        self.names = set(self.guiders)
        if "guider" in self.guiders and "guidance_scale" in pipe.guider.config:
            self.names |= {"guidance_scale"} - {*taken}
        if (
            isinstance(getattr(pipe, "scheduler", None), SchedulerMixin)
            and "scheduler" not in taken
        ):
            self.names |= {"scheduler", "scheduler_config"}

    def build(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that stand for a request's choices."""
        chosen = {name: given[name] for name in self.names if given.get(name) is not None}
        try:
            for name in chosen.keys() & self.guiders:
                chosen[name] = self._guider(name, chosen[name])
            if chosen.keys() & {"scheduler", "scheduler_config"}:
                config = chosen.pop("scheduler_config", {})
                chosen["scheduler"] = self._scheduler(chosen.get("scheduler"), config)
        except ConfigError as error:
            raise InvalidRequest(str(error)) from error
        return chosen

    def take(self, arguments: dict[str, Any]) -> dict[int, Any]:
        """Remove the choices from a run's arguments, and key each by the id of what it replaces."""
        chosen = {name: arguments.pop(name) for name in self.names if name in arguments}
        if (scale := chosen.pop("guidance_scale", None)) is not None:
            guider = chosen.get("guider", self._pipe.guider)
            check_keys("guider", {"guidance_scale": scale}, type(guider))
            chosen["guider"] = guider.new(guidance_scale=scale)
        return {id(getattr(self._pipe, name)): new for name, new in chosen.items()}

    def _scheduler(self, name: str | None, config: dict[str, Any]) -> Any:
        if fixed := [key for key in _TRAINING if key in config]:
            raise InvalidRequest(f"scheduler_config.{fixed[0]}: only the stage's config may set it")
        old = self._pipe.scheduler
        return new_scheduler(old, _stock_class("scheduler", name, old, SchedulerMixin), config)

    def _guider(self, name: str, given: Any) -> Any:
        if not isinstance(given, dict):
            raise InvalidRequest(f"{name}: expected a mapping of a guider's `class` and settings")
        old, settings = getattr(self._pipe, name), dict(given)
        kind = _stock_class(f"{name}.class", settings.pop("class", None), old, BaseGuidance)
        check_keys(name, settings, kind)
        try:
            return old.new(**settings) if kind is type(old) else kind(**settings)
        except (ValueError, TypeError, ImportError) as error:
            raise InvalidRequest(f"{name}: {error}") from error


def _stock_class(parameter: str, name: Any, old: Any, parent: type) -> Any:
    """Look a class up in diffusers alone, since a request must not make the stage import code."""
    if name is None:
        return type(old)
    module = diffusers.schedulers if parent is SchedulerMixin else diffusers.guiders
    names = [each for each in dir(module) if each.endswith(("Scheduler", "Guidance"))]
    kind = getattr(module, name) if name in names else parent
    if kind is parent or not issubclass(kind, parent):
        others = {*names} - {str(name), parent.__name__}
        raise InvalidRequest(f"{parameter}: {unknown('class', name, others)}")
    return kind
