"""Text deltas, stop strings and reasoning, with no model. A whole `decode` is the oracle."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from omnistage.workers.model.reasoning import ReasoningSplitter
from omnistage.workers.text.output.answer import FreeAnswer
from omnistage.workers.text.output.detokenizer import Detokenizer
from omnistage.workers.text.output.stops import Stops
from tests.support import SMOL
from tests.support.text import load_tokenizer


@pytest.fixture(scope="module")
def byte_level():
    return load_tokenizer(SMOL)


@pytest.fixture(scope="module")
def byte_fallback():
    names = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a"]
    return LlamaTokenizer(vocab={name: n for n, name in enumerate(names)}, merges=[("▁", "a")])


def deltas(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.add, tokens), detokenizer.finish()]


@given(st.text("ab \n.é😀漢字👩‍🚀", max_size=60))
def test_deltas_join_to_the_text_and_never_split_a_character(byte_level, byte_fallback, text):
    for tokenizer in (byte_level, byte_fallback):
        tokens = tokenizer(text, add_special_tokens=False).input_ids
        assert "".join(deltas(tokenizer, tokens)) == tokenizer.decode(tokens)


@given(st.lists(st.integers(100, 272), max_size=80))
def test_any_bytes_decode_as_they_do_whole(byte_level, tokens):
    assert "".join(deltas(byte_level, tokens)) == byte_level.decode(tokens)


def test_invalid_bytes_keep_the_stream_moving_at_linear_cost(byte_level):
    class Counting:
        tokens = 0

        def decode(self, tokens, **options):
            self.tokens += len(tokens)
            return byte_level.decode(tokens, **options)

    counting = Counting()
    chunks = deltas(counting, [byte_level.convert_tokens_to_ids("¡")] * 5000)
    assert "".join(chunks) == "\N{REPLACEMENT CHARACTER}" * 5000
    assert max(map(len, chunks)) < 32 and counting.tokens < 32 * 5000


def write(tokenizer, text, stop=(), thinking=False):
    answer = FreeAnswer(Detokenizer(tokenizer), Stops(stop), splitter=ReasoningSplitter(thinking))
    sent = ""
    for token in tokenizer(text).input_ids:
        sent += answer.add(token)[1]
        if answer.stopped:
            break
    return sent + answer.finish(), answer


@given(st.text("ab <\n", max_size=30), st.text("ab \n", min_size=1, max_size=4))
def test_the_text_ends_before_the_first_stop_string(byte_level, text, stop):
    sent, answer = write(byte_level, text, [stop])
    assert (sent, answer.stopped) == (text.partition(stop)[0], stop in text)


@given(st.text("abc", max_size=12), st.lists(st.text("abc", min_size=1, max_size=4), max_size=8))
def test_many_stop_strings_are_found_as_if_each_were_tried(text, stops):
    starts = range(len(text))
    found = [at for at in starts if text.startswith(tuple(stops), at)]
    begun = [at for at in starts if any(stop.startswith(text[at:]) for stop in stops)]
    assert Stops(stops).find(text) == ([*found, *begun, len(text)][0], bool(found))


@given(st.text("ab é😀", min_size=1, max_size=6), st.text("ab é😀", max_size=6))
def test_deltas_continue_the_prompts_text(byte_level, byte_fallback, prompt, text):
    for tokenizer in (byte_level, byte_fallback):
        before, tokens = tokenizer([prompt, text], add_special_tokens=False).input_ids
        detokenizer = Detokenizer(tokenizer, before)
        made = "".join([*map(detokenizer.add, tokens), detokenizer.finish()])
        assert tokenizer.decode(before) + made == tokenizer.decode(before + tokens)


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\nhm\n\nyes\n</think>\n\nA boat.\nMore", False, ("A boat.", "hm\n\nyes", False)),
        ("hm</think> A boat.", True, ("A boat.", "hm", False)),
        ("<think>hm, and then", False, ("", "hm, and then", True)),
        (" <thin ice", False, (" <thin ice", "", False)),
        ("Use <think> tags", False, ("Use <think> tags", "", False)),
    ],
)
def test_a_reasoning_block_is_kept_out_of_the_answer(byte_level, text, opened, expected):
    sent, answer = write(byte_level, text, ["\n"], opened)
    assert (sent, answer.splitter.reasoning, answer.splitter.thinking) == expected
