"""Streamed text is cut into sentences."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistage.orchestrator.request.sentences import MAX_CHARACTERS, Clauses, Sentences


def cut(*parts):
    sentences = Sentences()
    return [each for part in parts for each in sentences.add(part)] + sentences.finish()


@pytest.mark.parametrize(
    "marked",
    [
        "It is 3.50 at example.com.|Really?!|Yes...|Fine",
        'Mr. J. Hale left, e.g. by bus.|"Stop!" she said.|"Why?"|So am I.|It\'s.|Done.',
        "Steps:\n|1. Mix it.\n|**2. Bake** for 20.|Serve.",
        "It opens on Jan. 5.|It is approx. 30 km, cf. Vol. 2.|Take No. 12.|No.|I will not.",
        "Come at 9 a.m. (local) or 5 p.m. EST.|It is 9 a.m. Monday.|We left at 6 p.m.|Bye.",
        "Acme Inc. (ACME) sells pens, ink, etc.|Sen. Hale met Lt. Roe in Jan.|They spoke.",
        "It is 20\u00b0C.|Nice.",
        "\u4f60\u597d\u3002|\u300c\u597d\uff01\u300d|\u518d\u89c1",
    ],
)
def test_sentences_end_where_a_reader_would_end_them(marked):
    joint = " " if marked[0].isascii() else ""
    assert cut(*marked.replace("|", joint)) == [each.strip() for each in marked.split("|")]


WORDS = st.sampled_from([*'.!" \n\u3002aA1', "Dr", " a.m", "Mon", ". ", " word" * 150, "x" * 700])


@given(st.lists(WORDS, max_size=30), st.integers(1, 40))
def test_sentences_lose_no_word_however_the_text_arrives(parts, size):
    text = "".join(parts)
    whole = cut(text)
    assert cut(*(text[at : at + size] for at in range(0, len(text), size))) == whole
    assert "".join("".join(whole).split()) == "".join(text.split())
    assert all(0 < len(each) <= MAX_CHARACTERS for each in whole)


@pytest.mark.parametrize(
    "marked",
    [
        "The sky appears blue|because light scatters, and blue does so most.",
        "Well, first of all,|you need flour, eggs and some milk;|then, mix.",
        "The first program was written|by a mathematician in London.",
        "Die Hauptstadt von Frankreich ist schon lange|die schoene Stadt Paris.",
        "It costs 1,200 dollars at 10:30 on Jan. 5, 2020.|Yes.",
        "Hi.|See [the page, which is long, and more](http://a.b) today.",
        "Yes, sure.|Cats like milk,|and dogs like bones, sticks and balls.",
    ],
)
def test_the_first_clause_is_short_and_the_later_ones_are_longer(marked):
    assert Clauses().split(marked.replace("|", " ")) == marked.split("|")


CLAUSE_WORDS = WORDS | st.sampled_from(
    [",", ", ", " and", " and ", " in ", " longer", " - ", "[", "]", "\uff0c", "2"]
)


@given(st.lists(CLAUSE_WORDS, max_size=30), st.integers(1, 40))
def test_clauses_lose_no_word_however_the_text_arrives(parts, size):
    text, clauses = "".join(parts), Clauses()
    found = [each for at in range(0, len(text), size) for each in clauses.add(text[at : at + size])]
    assert found + clauses.finish() == Clauses().split(text)
    assert "".join("".join(Clauses().split(text)).split()) == "".join(text.split())
