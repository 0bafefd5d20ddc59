"""Hands the calls to a shared pipeline's components to the run that makes them."""

import functools
import inspect
from typing import Any

from greenlet import getcurrent

from .calls import Function, wrap_calls
from .merge import Denoiser
from .pipeline import Pipeline
from .run import Run


def intercept(pipeline: Pipeline) -> list[Denoiser]:
    """Makes runs park at each denoiser, and returns those."""
    for module in pipeline.text_encoders.values():
        module.forward = _through_run("text_encoder", module.forward)
    for name, module in pipeline.components.items():
        if name == "vocoder":
            module.forward = _through_run("decoder", module.forward)
        elif hasattr(module, "encode") and hasattr(module, "decode"):
            module.encode = _through_run(None, module.encode)
            module.decode = _through_run("decoder", module.decode)
    found = []

    def parking(names: list[str], stock: Function) -> Function:
        found.append(denoiser := Denoiser(stock, names))

        def call(*args: Any, **kwargs: Any) -> Any:
            if isinstance(run := getcurrent(), Run):
                return run.forward(denoiser, args, kwargs)
            return stock(*args, **kwargs)

        return call

    for module in pipeline.denoisers.values():
        names = list(inspect.signature(module.forward).parameters)
        wrap_calls(module, functools.partial(parking, names))
    return found


def _through_run(part: str | None, method: Function) -> Function:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if isinstance(run := getcurrent(), Run):
            return run.component(part, method, args, kwargs)
        return method(*args, **kwargs)

    return call
