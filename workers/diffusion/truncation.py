"""Warns a request that its prompt was truncated, which many pipelines do silently.

Importing this module also passes each of diffusers' own warnings to the run that caused it.
"""

import logging
from typing import Any

from ..model.wrapping import Function
from .calls import wrap_calls
from .run import Run


class _RunWarnings(logging.Handler):
    """Adds diffusers' warnings to the current run."""

    def emit(self, record: logging.LogRecord) -> None:
        if run := Run.current():
            message = record.getMessage()
            # After the colon comes the dropped text, which may be another stage's secret.
            run.warnings.append(message.partition(":")[0] if "truncated" in message else message)


logging.getLogger("diffusers").addHandler(_RunWarnings(logging.WARNING))


def detect_in(tokenizer: Any) -> None:
    """Make the tokenizer note, on the current run, each text that it truncates."""

    def call(stock: Function, /, text: Any = None, *args: Any, **kwargs: Any) -> Any:
        texts = [text] if isinstance(text, str) else text
        plain = isinstance(texts, list) and all(isinstance(each, str) for each in texts)
        if plain and kwargs.get("truncation") and (run := Run.current()):
            limit = kwargs.get("max_length") or tokenizer.model_max_length
            special = kwargs.get("add_special_tokens", True)
            for each in filter(None, texts):
                whole = stock(each, add_special_tokens=special, verbose=False)
                if (count := len(whole["input_ids"])) > limit:
                    run.truncations.append(f"a text of {count} tokens was truncated to {limit}")
        return stock(text, *args, **kwargs)

    wrap_calls(tokenizer, call)


def warnings_of(run: Run) -> list[str]:
    """Return a run's warnings, adding our truncations unless diffusers has reported as many."""
    reported = sum("truncated" in warning for warning in run.warnings)
    return run.warnings if reported >= len(run.truncations) else run.warnings + run.truncations
