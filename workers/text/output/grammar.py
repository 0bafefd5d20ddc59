"""Constrains an answer to `json_schema` or `regex`. llguidance says which tokens may come next."""

import codecs
import json
import math
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from ....stages.types.text import TextRequest
from ....transport.errors import InvalidRequest, StageError
from .answer import Answer, FreeAnswer

JSON_OPTIONS: Any = {
    # Given a choice of whitespace, a small model may write nothing else.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Otherwise a model that starts to escape a letter is forced to end on a control character.
    "json_allow_general_unicode_escapes": True,
}


def token_table(tokenizer: Any, eos: frozenset[int]) -> LLTokenizer:
    """Build llguidance's table of a tokenizer's tokens."""
    try:
        return from_tokenizer(tokenizer, eos_token=sorted(eos) or None)
    except ValueError as error:
        raise ValueError(f"the model's tokenizer is unsupported: {error}") from None


def grammar_of(request: TextRequest) -> str:
    """Return the grammar of the request's `json_schema` or `regex`."""
    if request.json_schema is None:
        return LLMatcher.grammar_from_regex(request.regex or "")
    schema = json.dumps(request.json_schema, allow_nan=False)
    return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_OPTIONS)


def compiled(table: LLTokenizer, grammar: str) -> LLMatcher:
    """Return a matcher at the grammar's start. An error is for its user to report."""
    # Where a call starts, every argument of every tool is an item.
    limits = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, verbose_errors=False)
    return LLMatcher(table, grammar, log_level=0, limits=limits)


class GrammarAnswer(Answer):
    """An answer that matches a grammar, after an optional reasoning block.

    `name` is the parameter that errors name. `thought` reads the block, and `think` is the token
    that may open it. The text is the very bytes that were matched, because a tokenizer's `decode`
    may drop a space."""

    def __init__(
        self,
        name: str,
        start: LLMatcher,
        table: LLTokenizer,
        thought: FreeAnswer,
        think: int | None,
    ) -> None:
        self.name, self.table, self.matcher = name, table, start.deep_copy()
        self._check(InvalidRequest)
        warnings = [f"{self.name}: {each}" for each in self.matcher.get_grammar_warnings()]
        super().__init__(splitter=thought.splitter, warnings=warnings)
        self.thought = thought
        self.think = think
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
        logits.masked_fill_(torch.from_numpy(banned).to(logits.device), -math.inf)

    def add(self, token: int) -> tuple[list[int], str]:
        outside, self._outside = token in self._outside, []
        if self.splitter.thinking or (outside and token == self.think):
            self.thought.add(token)
            self.stopped = self.thought.stopped
            if not self.splitter.thinking:  # Models are trained to leave a blank line here.
                tokenize = self.table.greedy_tokenize
                self._outside = tokenize("\n") + tokenize("\n\n")
        elif not outside or self.matcher.validate_tokens([token]):
            return [token], self._match(token)
        return [token], ""

    def _match(self, token: int) -> str:
        """Advance the grammar by one token, and return the token's text."""
        self.matcher.consume_token(token)
        self._check()
        ended = token in self.table.eos_tokens
        self.stopped = ended or self.matcher.is_stopped()
        return "" if ended else self._decoder.decode(self.table.decode_bytes([token]))

    def _check(self, error_type: type[Exception] = StageError) -> None:
        if self.matcher.is_error():
            raise error_type(f"{self.name}: {self.matcher.get_error().strip()}")

    def finish(self) -> str:
        if not (self.splitter.thinking or self.stopped or self.matcher.is_accepting()):
            self.problem = (
                f"{self.name}: the tokens ran out before the text was complete; "
                "raise max_tokens, or bound the text's length"
            )
        return ""
