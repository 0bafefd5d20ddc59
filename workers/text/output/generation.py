"""One request under way: from each step's logits to its next token, its stream and its output."""

from collections import deque
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from ....stages.types.text import TextRequest, Usage
from ....transport.errors import StageError
from ....transport.messages import TextDelta
from ...model.control.lora import Selection
from ...runtime.outlet import Outlet
from ..input.prompt import Prompt
from ..sequence import Sequence
from .answer import Answer
from .sampling import Sampler


class Generation:
    def __init__(
        self,
        request: TextRequest,
        sequence: Sequence,
        prompt: Prompt,
        sampler: Sampler,
        answer: Answer,
        lora: Selection,
        outlet: Outlet | None,
    ) -> None:
        self.sequence = sequence
        self.lora = lora
        self.acquired = False
        self.gives_cache = request.return_kv_cache
        self.continued = prompt.continued
        self._prompt_tokens = len(prompt.tokens)
        self._sampler = sampler
        self._answer = answer
        self._outlet = outlet
        self._top = request.top_logprobs
        self._scores: list[tuple[float, Tensor, Tensor]] | None = None
        # Text that was streamed before a crash stands, and the model goes on from its tokens.
        self._sent = deque(outlet.tokens if outlet else ())
        if request.logprobs or request.top_logprobs:
            self._scores = []  # so each of those tokens takes its step again
        while self._sent and self._scores is None:
            self._append(self._repeat())

    def advance(self, logits: Tensor) -> bool:
        """Whether its output is ready. Tensors cover the last token too, which takes a step."""
        sequence = self.sequence
        if sequence.ended:
            return True
        if sequence.search and sequence.search.found:
            self._take(sequence.search.found)
            return not sequence.layers
        logprobs = None if self._scores is None else logits.log_softmax(-1)
        if self._sent:
            token = self._repeat()
        else:
            self._answer.restrict(logits)
            token = self._sampler.pick(logits, sequence, self._answer.allowed())
            if self._outlet:
                self._outlet.tokens.append(token)
        if self._scores is not None and logprobs is not None:
            self._scores.append((float(logprobs[token]), *logprobs.topk(self._top)))
        self._append(token)
        return sequence.ended and not sequence.layers and not self.gives_cache

    def _take(self, tokens: list[int]) -> None:
        """The whole answer of a beam search."""
        self.sequence.size = len(self.sequence.tokens) + len(tokens)
        for token in tokens:
            if not self.sequence.ended:
                self._append(token)

    def _repeat(self) -> int:
        self._sampler.skip(self._answer.allowed())
        return self._sent.popleft()

    def _append(self, token: int) -> None:
        sequence, answer = self.sequence, self._answer
        tokens, delta = answer.add(token)
        sequence.tokens += tokens
        if answer.stopped or len(sequence.tokens) >= sequence.size:
            delta += answer.finish()
            sequence.ended = True
            if answer.thinking:
                raise StageError(
                    "the model was still reasoning after "
                    f"{len(sequence.tokens) - sequence.prompt_length} tokens, and gave no answer; "
                    "raise max_tokens, or turn reasoning off in chat_template_kwargs"
                )
        if delta and self._outlet:
            self._outlet.emit(TextDelta(delta))

    def output(self) -> dict[str, Any]:
        sequence, answer, prompt = self.sequence, self._answer, self._prompt_tokens
        tokens = sequence.tokens[sequence.prompt_length :]
        usage = Usage(prompt, len(tokens), prompt + len(tokens), min(sequence.reused, prompt))
        output = {
            "text": answer.text,
            "token_ids": tokens,
            "finish_reason": "stop" if answer.stopped else "length",
            "usage": structs.asdict(usage),
            "seed": self._sampler.settled["seed"],
            "reasoning": answer.reasoning,
            "json": answer.parsed(),
        }
        if self._scores:
            chosen, top, ids = zip(*self._scores, strict=True)
            output["logprobs"] = torch.tensor(chosen)
            if self._top:
                output |= {"top_logprobs": torch.stack(top), "top_token_ids": torch.stack(ids)}
        if sequence.layers:
            output["hidden_states"] = sequence.hidden_states()
        return output
