"""Tells a request that its text was cut: many pipelines do not."""

import logging
from typing import Any

from greenlet import getcurrent

from .calls import subclass
from .run import Run


class RunWarnings(logging.Handler):
    """Hands what diffusers warns of to the run that caused it."""

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(run := getcurrent(), Run):
            message = record.getMessage()
            # After the colon comes the text that was cut, which may be another stage's secret.
            run.warnings.append(message.partition(":")[0] if "truncated" in message else message)


logging.getLogger("diffusers").addHandler(RunWarnings(logging.WARNING))


def watch(tokenizer: Any) -> None:
    stock = type(tokenizer)

    def call(self: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
        texts = [text] if isinstance(text, str) else text
        plain = isinstance(texts, list) and all(isinstance(each, str) for each in texts)
        if plain and kwargs.get("truncation") and isinstance(run := getcurrent(), Run):
            limit = kwargs.get("max_length") or self.model_max_length
            special = kwargs.get("add_special_tokens", True)
            for each in filter(None, texts):
                whole = stock.__call__(self, each, add_special_tokens=special, verbose=False)
                if (count := len(whole["input_ids"])) > limit:
                    run.cuts.append(f"a text of {count} tokens was truncated to {limit}")
        return stock.__call__(self, text, *args, **kwargs)

    tokenizer.__class__ = subclass(stock, __call__=call)


def warnings_of(run: Run) -> list[str]:
    """Ours are left out where diffusers has told of as many cuts."""
    told = sum("truncated" in warning for warning in run.warnings)
    return run.warnings if told >= len(run.cuts) else run.warnings + run.cuts
