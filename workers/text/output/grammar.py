"""`json_schema` and `regex`: llguidance says which tokens may come next."""

import codecs
import json
import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from ....stages.types.text import TextRequest
from ....transport.errors import InvalidRequest, StageError
from .answer import END_THINK, THINK, Answer, FreeAnswer

# Given a choice of whitespace, a small model may write nothing else.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    def __init__(self, tokenizer: Any, eos: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._eos = eos

    @cached_property
    def _table(self) -> LLTokenizer:
        """Takes about a second, so the first request that needs it pays."""
        return from_tokenizer(self._tokenizer, eos_token=sorted(self._eos) or None)

    def answer(self, request: TextRequest, prompt: str, thought: FreeAnswer) -> "MatchedAnswer":
        """`thought` reads the reasoning block, if there is one."""
        name = "regex" if request.json_schema is None else "json_schema"
        try:
            table = self._table
        except ValueError as error:
            raise InvalidRequest(f"{name}: the model's tokenizer is unsupported: {error}") from None
        try:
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
        may_think = not thought.thinking and not prompt.rstrip().endswith(END_THINK)
        think = self._tokenizer.get_added_vocab().get(THINK) if may_think else None
        return MatchedAnswer(name, table, matcher, thought, think)


class MatchedAnswer(Answer):
    """The text is the very bytes that were matched: a tokenizer's `decode` may drop a space."""

    def __init__(
        self,
        name: str,
        table: LLTokenizer,
        matcher: LLMatcher,
        thought: FreeAnswer,
        think: int | None,
    ) -> None:
        self._name = name
        self._table = table
        self._matcher = matcher
        self._thought = thought
        self._think = think
        self._aside = [] if think is None else [think]  # may come next, outside the text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.thinking = thought.thinking
        self.warnings = [f"{name}: {warning}" for warning in matcher.get_grammar_warnings()]

    def restrict(self, logits: Tensor) -> None:
        if self.thinking:
            return
        open_to = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._check()
        banned = np.ones(len(logits), bool)  # a model may have more rows than its tokenizer
        banned[: len(open_to)] = open_to == 0
        banned[self._aside] = False
        if logits.masked_fill_(torch.from_numpy(banned), -math.inf).max() == -math.inf:
            raise StageError(f"{self._name}: the model has no token that may come next")

    def add(self, token: int) -> tuple[list[int], str]:
        aside, self._aside = token in self._aside, []
        if self.thinking or (aside and token == self._think):
            self._reason(token)
        elif not aside or self._matcher.validate_tokens([token]):
            return [token], self._match(token)
        return [token], ""

    def _reason(self, token: int) -> None:
        thought = self._thought
        thought.add(token)
        self.thinking, self.stopped = thought.thinking, thought.stopped
        self.reasoning = thought.reasoning
        if not self.thinking:  # models are trained to leave a blank line here
            self._aside = [t for gap in ("\n", "\n\n") for t in self._table.greedy_tokenize(gap)]

    def _match(self, token: int) -> str:
        self._matcher.consume_token(token)
        self._check()
        ended = token in self._table.eos_tokens
        self.stopped = ended or self._matcher.is_stopped()
        delta = "" if ended else self._decoder.decode(self._table.decode_bytes([token]))
        self.text += delta
        return delta

    def _check(self) -> None:
        if self._matcher.is_error():
            raise StageError(f"{self._name}: {self._matcher.get_error().strip()}")

    def finish(self) -> str:
        if not (self.thinking or self.stopped or self._matcher.is_accepting()):
            raise StageError(
                f"{self._name}: the tokens ran out before the text was complete; "
                "raise max_tokens, or bound the text's length"
            )
        return ""

    def parsed(self) -> Any:
        return json.loads(self.text) if self._name == "json_schema" else None
