"""The talker reads one of the thinker's thoughts for each speech code that it writes."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen2_5OmniTalkerForConditionalGeneration

from omnistage import InvalidRequest
from omnistage.plugin import Context, Decoder, Inlet, Job, Limits

from . import TalkerOptions, TalkerRequest
from .engine import SubmodelEngine
from .sampler import Sampler

_NOT_THOUGHTS = "thoughts: expected those of a thinker of the same model"


class _Model(Qwen2_5OmniTalkerForConditionalGeneration):  # type: ignore[misc]
    """The stock talker, loaded from a checkpoint that holds the other submodels too."""

    _keys_to_ignore_on_load_unexpected = [r"^thinker\.", r"^token2wav\."]


@dataclass
class TalkerState:
    """One request in the talker."""

    request: TalkerRequest
    sampler: Sampler
    thoughts: deque[Tensor] = field(default_factory=deque)  # The unread ones, one for each token.
    speaker: str = ""
    positions: Tensor | None = None
    context: Context | None = None


class Talker(SubmodelEngine[TalkerState]):
    """Decodes in shared steps. A request pauses whenever it has caught up with the thinker."""

    def __init__(self, options: TalkerOptions, threads: int) -> None:
        super().__init__(options, threads)
        model = self.load(_Model, "talker")
        self._decoder = Decoder(model.model, model.codec_head)
        self._as_padded = options.as_padded
        self._start = [model.codec_pad_token, model.codec_bos_token]
        self._ends = (model.codec_pad_token, model.codec_eos_token)
        self.limits = Limits(options.max_batch_size, Decoder.rows_per_step)

    def open(self, job: Job[TalkerState]) -> None:
        request, model = self.options.parse(job.params | job.inputs), self.model
        sampler = Sampler(request, [model.codec_mask_token, *self._start], [model.codec_bos_token])
        job.state, job.settled_params = TalkerState(request, sampler), sampler.settled
        if not isinstance(request.thoughts, Inlet):
            self._receive(job.state, request.thoughts)
        self._prepare(job)

    def on_input(self, job: Job[TalkerState]) -> None:
        self._prepare(job)

    def step(self, jobs: list[Job[TalkerState]]) -> None:
        readings = self._decoder.step([job.state.context for job in jobs if job.state.context])
        for job, reading in zip(jobs, readings, strict=True):
            try:
                if reading.logits is not None:
                    self._add_code(job, job.state.sampler.pick(reading.logits))
                if job.output is None:
                    self._prepare(job)
            except Exception as error:
                job.error = error

    def _receive(self, state: TalkerState, chunks: Any) -> None:
        """Check chunks of thoughts, and add them to the unread ones."""
        for chunk in chunks if isinstance(chunks, list) else [None]:
            match chunk:
                case {"speaker": str(speaker), "positions": Tensor() as positions}:
                    state.speaker, state.positions = speaker, positions.clone()
            states = chunk.get("states") if isinstance(chunk, dict) else None
            width = self.model.config.embedding_size
            if not isinstance(states, Tensor) or states.shape[1:] != (width,):
                raise InvalidRequest(_NOT_THOUGHTS)
            # Copy the states, so that their shared memory is released.
            state.thoughts += states.to(self.model.device, self.model.dtype, copy=True)

    def _prepare(self, job: Job[TalkerState]) -> None:
        """Give the decoder its next input, or make the job wait for the thinker."""
        state, ended = job.state, True
        if isinstance(inlet := state.request.thoughts, Inlet):
            self._receive(state, inlet.take())
            ended = inlet.ended
        thoughts, context = state.thoughts, state.context
        if context is None:
            # The first input has the prompt's thoughts, the speaker's token and the answer's first.
            count = 2 + (0 if state.positions is None else state.positions.shape[-1])
            if state.positions is not None and len(thoughts) > count:
                first = torch.stack([thoughts.popleft() for _ in range(count)])
                context = state.context = self._first_context(first, state.positions)
            elif ended:
                raise InvalidRequest(_NOT_THOUGHTS)
        elif not context.rows and (len(thoughts) > 1 or ended):
            # The last thought is padding, which the talker reads for as long as it keeps speaking.
            thought = thoughts.popleft() if len(thoughts) > 1 else thoughts[0].clone()
            context.unread = self._input(thought[None], state.sampler.tokens[-1:])
        job.need = context.need if context and context.rows else None

    def _first_context(self, thoughts: Tensor, positions: Tensor) -> Context:
        # The stock talker uses its start codes and the pictures' positions only if it is given an
        # attention mask, and 5.27's `generate` drops the mask of a prompt that has no padding.
        if self._as_padded:
            return Context(self._input(thoughts, self._start), positions)
        return Context(self.model.thinker_to_talker_proj(thoughts), torch.arange(len(thoughts)))

    def _input(self, thoughts: Tensor, codes: list[int]) -> Tensor:
        """Add the codes' embeddings to the last thoughts, in place, and project them all."""
        embed = self.model.get_input_embeddings()
        thoughts[-len(codes) :] += embed(torch.tensor(codes, device=thoughts.device))
        projected: Tensor = self.model.thinker_to_talker_proj(thoughts)
        return projected

    def _add_code(self, job: Job[TalkerState], code: int) -> None:
        """End the job if this code is its last."""
        state, codes = job.state, job.state.sampler.tokens
        stopped = code in self._ends
        if not stopped and len(codes) < state.request.max_tokens:
            return
        if not stopped:
            job.warnings.append(f"the speech was cut at max_tokens ({len(codes)} codes)")
        job.output = {
            "codes": codes[:-1] if stopped else codes,
            "finish_reason": "stop" if stopped else "length",
            "speaker": state.speaker,
            "seed": state.request.seed,
            "random_state": state.sampler.generator.get_state().numpy().tobytes(),
        }
