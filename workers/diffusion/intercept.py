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
    """Returns what stands for each component. So far, runs park only at the denoisers."""
    found = []

    def through_run(part: str, like: Function, stock: Function) -> Function:
        found.append(own := Denoiser(stock, list(inspect.signature(like).parameters), part))

        @functools.wraps(like)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not isinstance(run := getcurrent(), Run):
                return stock(*args, **kwargs)
            return (run.forward if part == "denoiser" else run.component)(own, args, kwargs)

        return call

    for name, module in pipeline.components.items():
        if name in pipeline.denoisers:
            wrap_calls(module, functools.partial(through_run, "denoiser", module.forward))
        elif name in pipeline.text_encoders or name == "vocoder":
            part = "decoder" if name == "vocoder" else "text_encoder"
            module.forward = through_run(part, module.forward, module.forward)
        elif hasattr(module, "encode") and hasattr(module, "decode"):
            module.encode = through_run("encoder", module.encode, module.encode)
            module.decode = through_run("decoder", module.decode, module.decode)
    return found
