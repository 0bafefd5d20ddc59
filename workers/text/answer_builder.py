"""Builds the `Answer` that a request asks for: free text, a choice, a grammar or tool calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache, partial
from typing import Any

from llguidance import LLTokenizer

from ...stages.types.text import TextRequest
from ...stages.types.tools import Tools
from ...transport.errors import InvalidRequest
from ..model.reasoning import END_THINK, THINK, ReasoningSplitter, opens_reasoning
from .input.prompt import PromptEncoder
from .output.answer import Answer, FreeAnswer
from .output.choices import ChoiceAnswer, build_trie
from .output.detokenizer import Detokenizer
from .output.grammar import GrammarAnswer, compiled, grammar_of, token_table
from .output.logprobs import TokenLogprobs
from .output.stops import Stops
from .sequence import Sequence
from .tools.answer import ResponseSplitter, ToolAnswer
from .tools.grammar import CallGrammar


class AnswerBuilder:
    """Keeps what all of one model's answers share."""

    def __init__(self, model: Any, encoder: PromptEncoder) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._config = model.generation_config
        self._seq2seq = model.config.is_encoder_decoder
        self._is_special = cache(partial(_is_special, encoder.tokenizer))
        self._trie = lru_cache(32)(partial(build_trie, encoder.tokenizer, encoder.vocab_size))
        # An agent sends the same tools at each turn, and a hundred take about 30 ms to compile.
        self._compiled = lru_cache(8)(lambda grammar: compiled(self._table, grammar))

    @cached_property
    def _table(self) -> LLTokenizer:
        """Building the table takes about a second, so the first request that needs it pays."""
        return token_table(self._tokenizer, self._encoder.eos)

    @cached_property
    def _special(self) -> dict[str, int]:
        """The tokens that llguidance knows only by their ids."""
        added, table = self._encoder.added_tokens.items(), self._table
        return {text: id for text, id in added if table.is_special_token(id)}

    def token_logprobs(self) -> TokenLogprobs:
        eos = self._encoder.eos
        with _refusing("token_logprobs"):
            return TokenLogprobs(self._table, lambda t: not (t in eos or self._is_special(t)))

    def build(self, request: TextRequest, prompt: Sequence, room: int) -> tuple[Answer, int]:
        """Return the answer, and the most tokens that it may take."""
        text = self._encoder.ending(prompt)
        if choices := request.choices:
            outputs = choices if isinstance(choices, dict) else {each: each for each in choices}
            trie = self._trie(tuple(outputs.items()), spaced=not text[-1:].isspace())
            if trie.depth > room:
                raise InvalidRequest(
                    f"choices: the longest has {trie.depth} tokens, and max_tokens and the prompt "
                    f"leave room for {room}"
                )
            return ChoiceAnswer(trie), trie.depth
        stop = request.stop
        if stop is None and not request.constrained:
            stop = self._config.stop_strings
        end = prompt.tokens[-4:] if prompt.continued and not self._seq2seq else []
        free = FreeAnswer(
            Detokenizer(self._tokenizer, [t for t in end if t >= 0 and not self._is_special(t)]),
            Stops([stop] if isinstance(stop, str) else stop or []),
            is_special=self._is_special,
            eos=frozenset() if request.ignore_eos else self._encoder.eos,
            splitter=ReasoningSplitter(opens_reasoning(text)),
        )
        may_think = not free.splitter.thinking and not text.rstrip().endswith(END_THINK)
        think = self._encoder.added_tokens.get(THINK) if may_think else None
        if tools := request.offered_tools:
            with _refusing("tools"):
                return self._with_tools(request, tools, prompt, free, think), room
        if not request.constrained:
            return free, room
        with _refusing(name := "regex" if request.json_schema is None else "json_schema"):
            start = self._compiled(grammar_of(request))
            return GrammarAnswer(name, start, self._table, free, think), room

    def _with_tools(
        self,
        request: TextRequest,
        tools: Tools,
        prompt: Sequence,
        free: FreeAnswer,
        think: int | None,
    ) -> ToolAnswer:
        schema = request.json_or_call
        syntax = self._encoder.call_syntax(request, prompt.has_media)
        template = getattr(self._tokenizer, "response_template", None)
        if template and not (tools.required or request.constrained or prompt.continued):
            free.splitter = ResponseSplitter(template, self._encoder.ending(prompt))
        grammar = CallGrammar(syntax, tools, self._special, schema)
        return ToolAnswer(
            grammar,
            self._compiled(grammar.lark),
            self._table,
            free=free,
            think=think,
            syntax=syntax,
            tools=tools,
            or_json=schema is not None,
        )


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Report an error from JSON or from llguidance as the fault of the parameter `name`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{name}: {error}") from None


def _is_special(tokenizer: Any, token: int) -> bool:
    """Return whether `skip_special_tokens` drops a token, unless the splitter needs it.

    A tokenizer may flag many more tokens than its `all_special_ids` list."""
    text = tokenizer.decode([token])
    if text in (THINK, END_THINK):
        return token in tokenizer.all_special_ids
    return bool(text != tokenizer.decode([token], skip_special_tokens=True))
