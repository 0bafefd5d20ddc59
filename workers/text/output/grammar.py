"""Constrains an answer to `json_schema` or `regex`. llguidance says which tokens may come next."""

import codecs
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from ....stages.types.text import TextRequest
from ....transport.errors import InvalidRequest, StageError
from ...model.reasoning import END_THINK, THINK
from .answer import Answer, FreeAnswer

# Given a choice of whitespace, a small model may write nothing else.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass
class Grammars:
    """Compiles requests' grammars for one tokenizer."""

    tokenizer: Any
    eos: frozenset[int]

    @cached_property
    def _table(self) -> LLTokenizer:
        """Building the table takes about a second, so the first request that needs it pays."""
        try:
            return from_tokenizer(self.tokenizer, eos_token=sorted(self.eos) or None)
        except ValueError as error:
            raise ValueError(f"the model's tokenizer is unsupported: {error}") from None

    def answer(self, request: TextRequest, prompt: str, thought: FreeAnswer) -> "GrammarAnswer":
        """`thought` reads the reasoning block, if the answer has one."""
        name = "regex" if request.json_schema is None else "json_schema"
        try:
            table = self._table
            if request.json_schema is None:
                grammar = LLMatcher.grammar_from_regex(request.regex or "")
            else:
                schema = json.dumps(request.json_schema, allow_nan=False)
                grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_ONE_LINE)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{name}: {error}") from None
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(table, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise InvalidRequest(f"{name}: {matcher.get_error().strip()}")
        may_think = not thought.splitter.thinking and not prompt.rstrip().endswith(END_THINK)
        think = self.tokenizer.get_added_vocab().get(THINK) if may_think else None
        return GrammarAnswer(name, table, matcher, thought, think=think)


@dataclass
class GrammarAnswer(Answer):
    """An answer that matches a grammar, after an optional reasoning block.

    The text is the very bytes that were matched, because a tokenizer's `decode` may drop a space.
    """

    name: str  # The parameter: `json_schema` or `regex`.
    table: LLTokenizer
    matcher: LLMatcher
    thought: FreeAnswer
    think: int | None  # The token that may open a reasoning block.

    def __post_init__(self) -> None:
        self.splitter = self.thought.splitter
        self.warnings = [f"{self.name}: {each}" for each in self.matcher.get_grammar_warnings()]
        # These tokens may come next although they are no part of the text.
        self._outside = [] if self.think is None else [self.think]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def restrict(self, logits: Tensor) -> None:
        if self.splitter.thinking:
            return
        allowed = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._check()
        banned = np.ones(len(logits), bool)  # A model may have more logits than its tokenizer.
        banned[: len(allowed)] = allowed == 0
        banned[self._outside] = False
        if logits.masked_fill_(torch.from_numpy(banned), -math.inf).max() == -math.inf:
            raise StageError(f"{self.name}: the model has no token that may come next")

    def add(self, token: int) -> tuple[list[int], str]:
        outside, self._outside = token in self._outside, []
        if self.splitter.thinking or (outside and token == self.think):
            self.thought.add(token)
            self.stopped = self.thought.stopped
            if not self.splitter.thinking:  # Models are trained to leave a blank line here.
                self._outside = [
                    t for gap in ("\n", "\n\n") for t in self.table.greedy_tokenize(gap)
                ]
        elif not outside or self.matcher.validate_tokens([token]):
            return [token], self._match(token)
        return [token], ""

    def _match(self, token: int) -> str:
        self.matcher.consume_token(token)
        self._check()
        ended = token in self.table.eos_tokens
        self.stopped = ended or self.matcher.is_stopped()
        return "" if ended else self._decoder.decode(self.table.decode_bytes([token]))

    def _check(self) -> None:
        if self.matcher.is_error():
            raise StageError(f"{self.name}: {self.matcher.get_error().strip()}")

    def finish(self) -> str:
        if not (self.splitter.thinking or self.stopped or self.matcher.is_accepting()):
            raise StageError(
                f"{self.name}: the tokens ran out before the text was complete; "
                "raise max_tokens, or bound the text's length"
            )
        return ""
