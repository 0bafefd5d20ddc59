"""/v1/completions: the chat route's stage, without its chat template."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar

from ..endpoint import EVENTS, Endpoint, Stream
from ..errors import invalid
from ..request.building import Order
from ..request.targets import Target
from ..request.text import TextBody, check_choices, chunks, head, put_sampling, usage
from ..response.answers import Answer
from ..service import Call


class Completion(TextBody, kw_only=True):
    idle: ClassVar = {"best_of": (1,), "echo": (False,), "suffix": ("",), "logprobs": (False,)}

    prompt: str | list[str | int | list[int]]


async def complete(call: Call, body: Completion) -> Any:
    target, given = call.service.target("chat"), body.prompt
    if given == []:
        raise invalid("prompt", "there is none")
    one = isinstance(given, str) or all(isinstance(token, int) for token in given)
    prompts = [given] if one else given
    check_choices(call, len(prompts) * body.n)
    for prompt in prompts:
        order = Order(call.omni, body, [target])
        order.put_prompt(prompt)
        put_sampling(order, target.stage, body)
        order.put_extras(call.extras)
        if "raw" in call.omni.ready(target.stage).signature.names:
            order.params.setdefault(target.stage, {}).setdefault("raw", True)
        for index in range(body.n):
            await call.start(order.request(index), order.part, [target.output.origin] * body.stream)
    top = head(call, "cmpl", "text_completion")
    if body.stream:
        return Stream(chunks(call, body, top, _pieces(call, target)))
    choices, texts = [], []
    async for choice in _pieces(call, target):
        texts.append(choice["text"])
        if choice["finish_reason"]:
            choices.append(choice | {"text": "".join(texts)})
            texts = []
    return top | {"choices": choices, "usage": usage(call)} | call.warned()


async def _pieces(call: Call, target: Target) -> AsyncIterator[dict[str, Any]]:
    for index, run in enumerate(call.runs):
        answer = Answer(call.omni, target.output)
        choice = {"index": index, "text": "", "logprobs": None, "finish_reason": None}
        async for happening in run.joined():
            if text := answer.text(happening):
                yield choice | {"text": text}
        yield choice | {"finish_reason": answer.finish_reason(run)}


ENDPOINTS = [
    Endpoint(
        "POST", "/v1/completions", "Continue a text", complete, Completion,
        gives=("application/json", EVENTS),
    )
]  # fmt: skip
