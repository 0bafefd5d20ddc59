"""/v1/completions: runs the chat route's stage without its chat template."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar

from ..call import Call
from ..endpoint import EVENTS, JSON, Router
from ..errors import invalid
from ..request.building import RequestBuilder
from ..response.answers import Answer
from .text import TextBody, Update, check_choices, respond

router = Router()


class Completion(TextBody, kw_only=True):
    """A text, token ids, or a list of either, to continue."""

    no_ops: ClassVar = {"best_of": (1,), "echo": (False,), "suffix": ("",), "logprobs": (False,)}
    id_prefix: ClassVar = "cmpl"
    objects: ClassVar = ("text_completion", "text_completion")

    prompt: str | list[str | int | list[int]]


@router.add("POST", "/v1/completions", gives=(JSON, EVENTS))
async def complete(call: Call, body: Completion) -> Any:
    """Continue a text."""
    target, given = call.service.target("chat"), body.prompt
    if given == []:
        raise invalid("prompt", "the list is empty; expected text or token ids")
    is_one = isinstance(given, str) or all(isinstance(token, int) for token in given)
    prompts, answers = [given] if is_one else given, []
    check_choices(call, len(prompts) * body.n)
    for prompt in prompts:
        builder = RequestBuilder(call.observer, body, target)
        builder.put_prompt(prompt)
        body.put_sampling(builder)
        builder.put_extras(call.extras)
        if "raw" in builder.ready.signature.names:
            builder.params.setdefault(target.stage, {}).setdefault("raw", True)
        streamed = [target.output.origin] if body.stream else []
        answers += [await call.ask(builder, streamed, choice) for choice in range(body.n)]
    return await respond(call, body, [_updates(answer) for answer in answers])


async def _updates(answer: Answer) -> AsyncIterator[Update]:
    async for text in answer.texts():
        yield {"text": text}
    yield {"text": "", "finish_reason": answer.finish_reason}
