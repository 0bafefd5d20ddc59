"""The talker reads one of the thinker's thoughts for each speech code that it writes."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from omnistage import InvalidRequest
from omnistage.plugin import Generation, Inlet, Job, Observer, require_finite

from .engine import SubmodelEngine, sampling

_NOT_THOUGHTS = "thoughts: expected those of a thinker of the same model"


class Thoughts:
    """The chunks that thinker.py describes. Reading waits for the thinker when it must."""

    def __init__(self, chunks: Iterable[Any], model: Any, width: int) -> None:
        rest = iter(chunks)
        match first := next(rest, None):
            case {"speaker": str(speaker), "prompt": Tensor() as prompt, "layout": dict(layout)}:
                self.speaker, self.prompt = speaker, prompt[None].to(model.device)
                self.layout = {name: value.to(model.device) for name, value in layout.items()}
            case _:
                raise InvalidRequest(_NOT_THOUGHTS)
        self._rows = self._rows_of(chain([first], rest), model, width)

    def read(self, count: int = 1) -> Tensor:
        """Return the next thoughts, as a batch of one. The last, which is padding, repeats."""
        return torch.stack([next(self._rows) for _ in range(count)])[None]

    def _rows_of(self, chunks: Iterable[Any], model: Any, width: int) -> Iterator[Tensor]:
        for chunk in chunks:
            states = chunk.get("states") if isinstance(chunk, dict) else None
            if not isinstance(states, Tensor) or states.shape[1:] != (width,) or not len(states):
                raise InvalidRequest(_NOT_THOUGHTS)
            yield from (states := states.to(model.device, model.dtype))
        yield from repeat(states[-1])  # type: ignore[index]


class Speaking(Observer):
    """Follows a talker's loop. A subclass gives each forward its thought."""

    def __init__(self, thoughts: Thoughts) -> None:
        self.thoughts = thoughts

    def on_output(self, model: Any, output: Any) -> None:
        require_finite(output.logits[:, -1], "the logits")


class Talker(SubmodelEngine):
    """Calls the stock talker's `generate`, which pauses when it has caught up with the thinker."""

    part = "talker"

    def run(self, job: Job[Generation]) -> dict[str, Any]:
        request = self.options.parse(job.params | job.inputs)
        chunks = request.thoughts if isinstance(request.thoughts, list) else []
        thoughts = Thoughts(
            self.received(job) if isinstance(request.thoughts, Inlet) else chunks,
            self.model,
            self.whole.config.thinker_config.text_config.hidden_size,
        )
        codes, stopped = self.speak(job, thoughts, sampling(job, request) | thoughts.layout)
        if not stopped:
            job.warnings.append(f"the speech was cut at max_tokens ({len(codes)} codes)")
        fields: dict[str, Any] = {"codes": codes, "finish_reason": "stop" if stopped else "length"}
        fields |= {"speaker": thoughts.speaker, "seed": request.seed}
        if "random_state" in self.options.output_type.__struct_fields__:
            fields["random_state"] = torch.get_rng_state().numpy().tobytes()
        return fields

    def speak(
        self, job: Job[Generation], thoughts: Thoughts, settings: dict[str, Any]
    ) -> tuple[list[Any], bool]:
        """Return the codes, and whether the talker ended them by itself."""
        model, prompt = self.model, thoughts.prompt
        # The first input has the prompt's thoughts, the speaker's mark and the answer's first.
        starts = prompt.new_tensor([[model.codec_pad_token, model.codec_bos_token]])
        tokens = torch.cat([torch.full_like(prompt, model.codec_mask_token), starts], 1)
        ends = [model.codec_pad_token, model.codec_eos_token]
        self.observe(job, _Replying(thoughts, self.options.as_padded))  # type: ignore[attr-defined]
        codes = model.generate(
            input_ids=tokens,
            inputs_embeds=thoughts.read(tokens.shape[1]),
            input_text_ids=torch.cat([prompt, torch.zeros_like(starts)], 1),  # Only for positions.
            suppress_tokens=[model.codec_bos_token],
            eos_token_id=ends,
            pad_token_id=model.codec_pad_token,
            **settings,
        )[0, tokens.shape[1] :].tolist()
        return (codes[:-1], True) if codes[-1] in ends else (codes, False)


class _Replying(Speaking):
    """Gives Qwen2.5-Omni's talker its thoughts, and the mask that `generate` drops.

    The talker adds its start codes and the pictures' positions only if it is given a mask, and
    transformers 5.27 drops the mask of a prompt that has no padding."""

    def __init__(self, thoughts: Thoughts, masked: bool) -> None:
        super().__init__(thoughts)
        self._masked, self._length = masked, 0

    def on_forward(self, model: Any, arguments: dict[str, Any]) -> None:
        if self._length:
            arguments["thinker_reply_part"] = self.thoughts.read()
        self._length += 1 if self._length else arguments["inputs_embeds"].shape[1]
        mask = self.thoughts.prompt.new_ones(1, self._length)
        arguments["attention_mask"] = mask if self._masked else None
