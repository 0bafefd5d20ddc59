"""Drives one request: from each step's logits to its next token, its stream and its output."""

import hashlib
import json
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from ....stages.types.text import TextRequest, Usage
from ....transport.errors import StageError
from ....transport.messages import TextDelta
from ...runtime.outlet import Outlet
from ..sequence import Sequence
from .answer import Answer
from .logprobs import TokenLogprobs
from .processors import Processors
from .sampling import NO_TOKEN, Sampler


@dataclass
class Generation:
    """The text engine's state for one job."""

    request: TextRequest
    sequence: Sequence
    sampler: Sampler
    answer: Answer
    outlet: Outlet | None
    processors: Processors | None = None
    token_logprobs: TokenLogprobs | None = None
    holds_adapters = False
    _text = ""
    _reasoning_tokens = 0

    def __post_init__(self) -> None:
        self._tensors = self.request.logprobs or self.request.top_logprobs > 0
        self._scored = self._tensors or self.request.token_logprobs
        self._scores: list[tuple[Tensor, Tensor, Tensor]] = []
        # Text that was streamed before a crash stands, and the model continues from its tokens.
        # Log-probabilities need each token's logits, so then every token takes its step again.
        self._streamed = deque(self.outlet.tokens if self.outlet else ())
        while self._streamed and not self._scored:
            self._append(self._streamed.popleft())

    @property
    def samples(self) -> bool:
        """Whether the next token is drawn from the logits."""
        return not (self.sequence.ended or self.sequence.search or self._streamed)

    def restrict(self, logits: Tensor) -> None:
        """Apply the generation config's processors and the answer's bans, in place."""
        if self.processors:
            self.processors.apply(logits)
        self.answer.restrict(logits)

    def advance(self, logits: Tensor, token: int | None) -> bool:
        """Take a step's logits and the token that it `samples`. Return whether the output is ready.

        Hidden states and the KV cache cover the last token too, which takes one more step."""
        sequence = self.sequence
        if sequence.ended:
            return True
        if sequence.search and (found := sequence.search.found):
            sequence.size = len(sequence.tokens) + len(found)
            for token in found:
                if not sequence.ended:
                    self._append(token)
            return not sequence.hidden_layers
        if token is None:
            token = self._streamed.popleft()
        elif token == NO_TOKEN:
            raise StageError(
                "the model has no token that may come next: its generation config, `choices`, "
                "`json_schema` and `regex` ban all between them"
            )
        elif self.outlet:
            self.outlet.tokens.append(token)
        if self._scored:
            logprobs = logits.float().log_softmax(-1)  # Before any penalty or ban.
            top = logprobs.topk(self.request.top_logprobs)
            if self._tensors:
                self._scores.append((logprobs[token].clone(), *top))
            if self.token_logprobs:
                self.token_logprobs.add(token, logprobs[token], *top)
        self._append(token)
        return sequence.ended and not sequence.hidden_layers and not self.request.return_kv_cache

    def _append(self, token: int) -> None:
        """Add a token to the answer, stream its text, and end the sequence if it is complete."""
        sequence, answer = self.sequence, self.answer
        was_thinking = answer.splitter.thinking
        tokens, delta = answer.add(token)
        sequence.tokens += tokens
        if answer.stopped or len(sequence.tokens) >= sequence.size:
            delta += answer.finish()
            sequence.ended = True
            if answer.splitter.thinking:
                answer.problem = (
                    "the model was still reasoning after "
                    f"{len(sequence.tokens) - sequence.prompt_length} tokens, and gave no answer; "
                    "raise max_tokens, or turn reasoning off in chat_template_kwargs"
                )
            if answer.problem and not self.request.allow_partial:
                raise StageError(answer.problem)
        thinks = was_thinking or answer.splitter.thinking
        self._reasoning_tokens += thinks
        self._text += delta
        entries = None
        if (logprobs := self.token_logprobs) and delta:
            entries = logprobs.release()
        elif logprobs and (thinks or (self._reasoning_tokens and not self._text)):
            logprobs.waiting.clear()
        thought = answer.splitter.take_reasoning() if self.request.stream_reasoning else None
        if (delta or thought) and self.outlet:
            self.outlet.emit(TextDelta(delta, reasoning=thought or None, logprobs=entries))

    def _calls(self) -> list[dict[str, Any]]:
        """Give each call an id, which a retry repeats. Some templates need nine characters."""
        source = repr((self.request.seed, self.sequence.tokens)) if self.answer.calls else ""
        return [
            {
                "id": hashlib.sha256(f"{at}{source}".encode()).hexdigest()[:9],
                "name": name,
                "arguments": arguments,
            }
            for at, (name, arguments) in enumerate(self.answer.calls)
        ]

    def output(self) -> dict[str, Any]:
        """Return the fields of a `TextOutput`."""
        sequence = self.sequence
        prompt = sequence.source_length or sequence.prompt_length
        tokens = sequence.tokens[sequence.prompt_length :]
        cached = min(sequence.cached_tokens, prompt)
        answer, reason = self.answer, "tool_calls" if self.answer.calls else "stop"
        has_json = self.request.json_schema is not None and not (answer.problem or answer.calls)
        output = {
            "text": self._text,
            "token_ids": tokens,
            "finish_reason": reason if answer.stopped else "length",
            "usage": structs.asdict(Usage(prompt, len(tokens), prompt + len(tokens), cached)),
            "seed": self.request.seed,
            "reasoning": answer.splitter.reasoning,
            "reasoning_tokens": self._reasoning_tokens,
            "json": json.loads(self._text) if has_json else None,
            "tool_calls": self._calls(),
            "token_logprobs": self.token_logprobs and self.token_logprobs.released,
        }
        if self._scores:
            chosen, top, ids = (torch.stack(each).cpu() for each in zip(*self._scores, strict=True))
            output["logprobs"] = chosen
            if self.request.top_logprobs:
                output |= {"top_logprobs": top, "top_token_ids": ids}
        if sequence.hidden_layers:
            output["hidden_states"] = sequence.hidden_states()
        return output
