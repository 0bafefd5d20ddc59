"""Markup is removed from a text for a voice, and its words are kept."""

import pytest

from omnistage.orchestrator.request.markup import strip_markup
from omnistage.orchestrator.request.sentences import split_sentences

MARKED = {
    "Read [the guide](https://example.com/a_(b) 'Title') first.": "Read the guide first.",
    "See ![a map](map.png), or <https://www.example.com/a?b=c>.": "See a map, or example.com.",
    "Go to https://example.com/docs/setup.": "Go to example.com.",
    "It is so[^1].\n[1]: https://example.com": "It is so.",
    "Good \U0001f600\U0001f468\u200d\U0001f469 day \u2764\ufe0f!": "Good day!",
    "Step 1\ufe0f\u20e3 is done \u2705": "Step 1 is done",
    "~~Old~~ **bold**, *thin*, __wide__ and `code`.": "Old bold, thin, wide and code.",
    "It takes ~5 days, or 3~4.": "It takes 5 days, or 3-4.",
    "## Tea\n\nTea\n===\n* * *\n> > Hot": "Tea\nTea\nHot",
    "- one\n  * two\n+ [x] three\n\u2022 four\n5. five": "one\ntwo\nthree\nfour\n5. five",
    "| Name | Age |\n|:--|--:|\n| Al | 3 |\n|Bo|4|": "Name, Age\nAl, 3\nBo, 4",
    "```python\nprint(my_name)\n```": "print(my name)",
    '<p>Tea &amp; <a href="/x">cake</a>s<br/>now</p><!-- no -->': "Tea & cakes now",
    "**It is hot. So dry.** [Look. Here](https://a.example/b)": "It is hot. So dry. Look. Here",
    "[S2](laughs) Hi.": "[S2] (laughs) Hi.",
    r"A \*star\* here": "A star here",
}


@pytest.mark.parametrize("text", MARKED)
def test_markup_goes_from_a_whole_text_and_from_each_of_its_sentences(text):
    assert strip_markup(text) == MARKED[text]
    pieces = " ".join(map(strip_markup, split_sentences(text)))
    assert pieces.split() == MARKED[text].split()


@pytest.mark.parametrize(
    "text",
    [
        "[S1] Hello. [S2] (laughs) Hi.",
        "Well [laughs] yes... \u266a la la \u266a <laugh> <break time='1s'/>",
        "2 * 3 is 2*3, and (a + b) * c is 2 ** 3.",
        "C# and F# are #1.",
        "If a < b and c > d, then |x| is -5.",
        "AT&T sells R&D at 5 \u00b0C for $3.",
        "\u0645\u06cc\u200c\u0631\u0648\u0645 \u0915\u094d\u200d\u0937",
    ],
)
def test_what_only_looks_like_markup_is_kept(text):
    assert strip_markup(text) == text
