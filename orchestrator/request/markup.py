"""Removes what a voice should not read aloud: Markdown, HTML tags and emoji.

The text is often one sentence of a stream, in which markup opens and never closes. A Markdown
parser would keep such marks as text, so each rule here looks at one mark and its neighbours. Every
repetition is bounded or cannot be retried, because the rules run on the event loop.
"""

import html
import re
from collections.abc import Callable

# Other tags may be meant for the voice, as <laugh> and <break/> are.
_INLINE_TAGS = "a|abbr|b|cite|code|del|em|font|i|img|ins|kbd|mark|s|small|span|strong|sub|sup|u"
_BLOCK_TAGS = (
    "article|blockquote|body|br|center|d[dlt]|details|div|figcaption|figure|footer|h[1-6r]|head"
    "|header|html|li|[ou]l|p|pre|section|summary|t[dhr]|table|tbody|tfoot|thead|title"
)
_TAG = r"</?(?:{})(?:\s[^<>=]{{0,99}}=[^<>]{{0,999}})?\s?/?>"
# Musical signs, from U+2669 to U+266F, are left: Bark sings between notes.
_EMOJI = (
    "\U0001f000-\U0001faff\u2600-\u2668\u2670-\u27bf\u2b05-\u2b07\u2b1b\u2b1c\u2b50\u2b55"
    "\u231a\u231b\u23e9-\u23fa\u25aa\u25ab\u25b6\u25c0\u25fb-\u25fe\U000e0020-\U000e007f"
)
_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"\\(?=[-*_#`~|.!+()\[\]])", ""),  # The backslash that escapes a mark.
    # Lines that hold no words: a code fence, a rule, a table's divider and a link's definition.
    (r"^ ?(?:`{3,}+|~{3,}+) ?[\w+#.-]*+ ?$|^[-=*_|: ]{3,}+$|^ ?\[[^\]\n]{1,99}\]: \w+://.*", ""),
    # What opens a line: a quotation, a heading, a bullet and a check box.
    (r"^ ?(?:>++ ?)*+(?:#{1,6}(?: |$)|[-+*\u2022\u25e6\u2023](?: |$)(?:\[[ xX]\] )?)?", ""),
    (r" ##++$", ""),
    # A link or a picture keeps its text, and a bare address its host. [S2](laughs) is no link.
    (r"(?<=\[S\d\])(?=\()", " "),
    (r"!?\[([^\[\]\n]{0,999})\]\((?:[^()\n]|\([^()\n]{0,99}\)){0,2000}+\)", r"\1"),
    (r"\]\(\w+://[^)\s]*+\)?|\[\^\w{1,20}\]:?|\[(?=[^\[\]\n]*+$)", ""),
    (r"<?\bhttps?://(?:www\.)?([\w.-]*\w)(?:[:/?#][^\s<>]*[^\s<>.,;:!?)\]*_\"'])?/?>?", r"\1"),
    (r"<!--[^<>]{0,999}-->|" + _TAG.format(_INLINE_TAGS), ""),
    (_TAG.format(_BLOCK_TAGS), " "),
    # A table's cells.
    (r"^ ?\|(?: .*|.*\|$)|^.* \|(?: .*|$)", lambda row: _cells(row[0])),
    # Emphasis and code. A star between two operands is a product, and `_` may join two words.
    (r"(?<=\d)~(?=\d)", "-"),
    (r"((?<=\S )\*\*?(?= \S)|(?<=[0-9A-Za-z)])\*\*?(?=[0-9A-Za-z(]))|[*`~]", r"\1"),
    (r"(?<=[^\W_])_++(?=[^\W_])", " "),
    (r"_", ""),
    (f"[{_EMOJI}][{_EMOJI}\u200d\ufe0f]*+", " "),
    ("[\ufe0f\u20e3]", ""),
    (r"  ++", " "),
    (r" (?=[.,;:!?](?:\s|$))", ""),
]
_COMPILED = [(re.compile(rule, re.MULTILINE | re.IGNORECASE), new) for rule, new in _RULES]


def strip_markup(text: str) -> str:
    """Return the words of a text, a line for each line that has any. Plain prose is unchanged."""
    text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    for rule, new in _COMPILED:
        text = rule.sub(new, text)
    text = re.sub(r"&#?\w{1,32};", lambda entity: html.unescape(entity[0]), text)
    return "\n".join(line.strip() for line in text.splitlines() if line.strip(" .,;:!?"))


def _cells(row: str) -> str:
    return ", ".join(filter(None, map(str.strip, row.split("|"))))
