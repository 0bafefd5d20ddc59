"""An answer that may call tools: free text up to a call's trigger, and then the calls' grammar."""

from contextlib import suppress
from copy import copy
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from torch import Tensor
from transformers.utils.chat_parsing import ResponseParser

from ....stages.types.tools import Tools
from ...model.reasoning import ReasoningSplitter
from ..output.answer import FreeAnswer
from ..output.grammar import GrammarAnswer
from ..output.stops import Stops
from .grammar import CallGrammar
from .syntax import Syntax

_MAX_GAP = 8  # The most white space before a call that is dropped as a part of it.


class ToolAnswer(GrammarAnswer):
    """Leaves the model free while it is `_watching` for a call, and constrains it within one.

    A call is constrained from the start if it is required, or if `or_json` makes JSON the only
    other answer."""

    def __init__(
        self,
        grammar: CallGrammar,
        start: LLMatcher,
        table: LLTokenizer,
        *,
        free: FreeAnswer,
        think: int | None,
        syntax: Syntax,
        tools: Tools,
        or_json: bool,
    ) -> None:
        super().__init__("tools", start, table, free, think)
        self._start = start
        self._grammar, self._syntax, self._or_json = grammar, syntax, or_json
        self._takes_more = tools.parallel and syntax.repeats
        self._watching = not (tools.required or or_json)
        self._trigger = Stops([syntax.trigger])
        self._held = ""  # Text that may turn out to be the start of a call.
        self._has_text = False

    def restrict(self, logits: Tensor) -> None:
        if not self._watching:
            super().restrict(logits)

    def add(self, token: int) -> tuple[list[int], str]:
        if not self._watching:
            return super().add(token)
        free, trigger = self.thought, self._syntax.trigger
        if token in free.eos:
            self.stopped = True
            return [token], ""
        if free.is_special(token) and not self.calls and not self._must_read(token):
            return [token], ""
        self._held += free.detokenizer.add(token)
        end, found = self._trigger.find(self._held)
        before, text = self._held[:end].rstrip(), ""
        if end - len(before) > _MAX_GAP:
            before = self._held[:end]
        if self.calls:  # What a model writes after its calls is a result that it has made up.
            self.stopped = bool(before)
        elif before:
            text, self._held = free.release(before, last=False), self._held[len(before) :]
            self._has_text |= bool(text)
            self.stopped = free.stopped
        if not found or self.stopped:
            return [token], text
        is_text = self._has_text and self._syntax.looks_like_json
        if is_text or (not self.calls and self.splitter.is_reasoning(self._held)):
            text, self._held = text + free.release(self._held, last=False), ""
        else:
            text += "" if self.calls else free.release("", last=True)
            self.splitter.thinking = False
            self._begin_call(self._held.lstrip().removeprefix(trigger))
        return [token], text

    def _must_read(self, token: int) -> bool:
        """Whether a special token is part of the trigger, or is for the response parser."""
        text = self.table.decode_str([token])
        if isinstance(self.splitter, ResponseSplitter):
            self.splitter.special.add(text)
            return True
        return text in self._syntax.trigger

    def _begin_call(self, overrun: str) -> None:
        """Bring the grammar up to the trigger, and to what its last token has beyond it."""
        self._watching, self._held, self._outside = False, "", []
        tokenize = self.table.greedy_tokenize
        self.matcher = self._start.deep_copy()  # `reset` would keep the captures.
        for part in self._grammar.parts(self._syntax.trigger):
            self.matcher.consume_tokens([part] if isinstance(part, int) else tokenize(part))
        self.matcher.try_consume_tokens([token for each in overrun for token in tokenize(each)])

    def _match(self, token: int) -> str:
        text = super()._match(token)
        if self._or_json:
            head, self._held = self._syntax.head, self._held + text
            self._has_text |= not (head.startswith(self._held) or self._held.startswith(head))
            if self._has_text:
                text, self._held = self._held, ""
                return text
        if self.stopped:
            self.calls += self._grammar.calls(self.matcher.get_captures())
            if self._takes_more and token not in self.thought.eos:
                self.stopped, self._watching, self._or_json, self._held = False, True, False, ""
        return ""

    def finish(self) -> str:
        if not self._watching:
            if not self.stopped and not (self._or_json and self._has_text):
                self.problem = "tools: the tokens ran out within a call; raise max_tokens"
                return ""
            return super().finish()
        if self.calls:
            return ""
        return self.thought.release(self._held + self.thought.detokenizer.finish(), last=True)


class ResponseSplitter(ReasoningSplitter):
    """Separates reasoning from the answer with transformers' parser and the model's template.

    The parser reads special tokens too. Those in `special` are removed from what it returns."""

    def __init__(self, template: dict[str, Any], prompt: str) -> None:
        super().__init__()
        # The grammar reads the calls. Left in, their field could only hide text or fail to parse.
        fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
        self._parser = ResponseParser(template | {"fields": fields}, prefix=prompt)
        self.special: set[str] = set()
        self._ended = False
        self._read(self._parser.initial_events)
        self.chunks, self._in_answer = [], False

    def add(self, text: str, last: bool) -> str:
        if self._ended:
            return text
        answer, self._ended = self._read(self._parser.feed(text)), last
        if last:
            thinking = self.thinking
            with suppress(ValueError):  # The answer lacks a field that the template requires.
                answer += self._read(self._parser.finalize()[1])
            self.thinking = thinking and not answer
        return answer

    def is_reasoning(self, text: str) -> bool:
        """Try `text` on a copy of the parser, as the block's end may show only once it is read."""
        events = copy(self._parser).feed(text)
        return self.thinking and all(event["type"] != "region_close" for event in events)

    def _read(self, events: list[dict[str, Any]]) -> str:
        answer = ""
        for event in events:
            text, is_answer = event.get("text", ""), event["field"] == "content"
            for token in self.special:
                text = text.replace(token, "")
            self.thinking = not is_answer and event["type"] != "region_close"
            if is_answer:
                answer += text if self._in_answer else text.lstrip()
                self._in_answer |= bool(answer)
            elif text:
                self.chunks.append(text)
        return answer
