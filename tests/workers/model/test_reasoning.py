"""The splitter of reasoning from the answer, which the text and openai engines share."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from omnistage.workers.model.reasoning import ReasoningSplitter


def split(chunks):
    splitter = ReasoningSplitter()
    text = "".join(splitter.add(chunk, last=False) for chunk in chunks)
    return text + splitter.add("", last=True), splitter.reasoning, splitter.thinking


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", " ", "\n", "a"])), st.data())
def test_the_split_into_reasoning_and_text_does_not_depend_on_the_chunks(words, draws):
    whole = "".join(words)
    bounds = [0, *sorted(draws.draw(st.lists(st.integers(0, len(whole))))), len(whole)]
    thought, closed, answer = whole.lstrip().removeprefix("<think>").partition("</think>")
    expected = (answer.lstrip(), thought.strip(), not closed)
    if not whole.lstrip().startswith("<think>"):
        expected = (whole, "", False)
    assert split(whole[a:b] for a, b in pairwise(bounds)) == expected


def test_a_second_block_is_text_even_if_it_starts_a_chunk():
    assert split(["<think>a</think>", "<think>b"]) == ("<think>b", "a", False)
