"""Cuts streamed text into sentences or clauses, in the same way however it was chunked."""

import re

MAX_CHARACTERS = 1000  # a longer sentence is cut at a space
_CLOSERS = "\"')\\]*_\u201d\u2019\u00bb\u300d\u300f\uff09"
_STOPS = ".!?\u2026\u061f\u0964"
_WIDE_STOPS = "\u3002\uff01\uff1f"  # no space follows these
_END = re.compile(
    f"\\n|[{_STOPS}][{_CLOSERS}]*(?=[^\\S\\n]*\\n|[^\\S\\n]+(?P<next>\\w+|\\S))"
    f"|[{_WIDE_STOPS}][{_CLOSERS}]*(?=[^{_WIDE_STOPS}{_CLOSERS}])"
)
_WORD = r"(?<![\w'\u2019\u00b0])(?:{})\.$"
# These go before a name, or lead to what follows, so they never end a sentence.
_NO_END = re.compile(
    _WORD.format(
        r"[A-HJ-Z]|[Ee]\.g|[Ii]\.e|Mrs?|Ms|Mx|Messrs|Drs?|Prof|St|Mt|Ft|vs?|cf|viz|Figs?|Gen|Capt"
        r"|Rev|Adm|Col|Cpl|Fr|Gov|Hon|Lt|Maj|Pres|Rep|Sen|Sgt|[Aa]pprox|incl|excl|esp"
    )
)
_NUMBERED = re.compile(r"[\W_]*\d{1,3}\.")  # an entry of a list
_DATES = "Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|Mon|Tues?|Wed|Thu(?:rs?)?|Fri|Sat|Sun"
# These may end a sentence too, so the next word decides.
_MAY_END = re.compile(
    _WORD.format(
        rf"\d*(?:[A-Za-z]{{1,2}}\.)+[A-Za-z]|{_DATES}|Nos?|Art|Inc|Ltd|Co|Corp|Bros|Jr|Sr|Ave|Rd"
        r"|Blvd|Rm|Ste|al|(?i:apt|ca?|ch|chap|dept|eq|est|etc|ext|fig|ft|hrs?|lbs?|max|min|oz|pp?"
        r"|para|ref|sec|tel|ver|vols?)"
    )
)
# A number, a bracket, a time zone or a date goes on from such an abbreviation.
_GOES_ON = re.compile(
    r"\d\w*|[(\[$\u00a3\u20ac#&+\u2013\u2014-]|[A-Z]{2,}|Eastern|Central|Pacific"
    rf"|{_DATES}|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
)
_LONGEST_ABBREVIATION = 16
# The places where a speaker could pause, the most natural first.
_PAUSE = re.compile(
    f"(?P<mark>[,;:\u060c][{_CLOSERS}]*(?=\\s\\D)|\\s[-\u2013](?=\\s)"
    "|[\u2014\u3001\uff0c\uff1a\uff1b](?=.))"
    r"|(?<=[^\W\d])(?P<conjunction>)"
    r"(?= (?:and|but|or|so|because|although|while|when|where|which|who|that|if)\s)"
    r"|(?<=[^\W\d])(?P<preposition>)"
    r"(?= (?:about|after|at|before|by|during|for|from|in|into|on|through|to|using|with|without)\s)"
    r"|(?<=[^\W\d]{5})(?P<word>)(?= \w+\s)"
)
# The fewest bytes before each kind of pause. The first clause is short, so that speech starts
# early. Later ones are longer, because a voice intones each clause by itself.
_FIRST_LENGTHS = {"mark": 8, "conjunction": 16, "preposition": 24, "word": 40}
_LATER_LENGTHS = {"mark": 24, "conjunction": 48, "preposition": 96, "word": 200}
_HEAD_START = 16  # After fewer bytes than this, as in "Sure!", the next clause is short too.


class Sentences:
    """Takes text with `add`, which returns the sentences that are complete so far."""

    def __init__(self) -> None:
        self._text = ""

    def add(self, more: str) -> list[str]:
        text, start, found = self._text + more, 0, []
        while (end := self._first_end(text[start : start + MAX_CHARACTERS])) is not None:
            found.append(text[start : start + end].strip())
            start += end
        self._text = text[start:]
        return [sentence for sentence in found if sentence]

    def finish(self) -> list[str]:
        rest, self._text = self._text.strip(), ""
        return [rest] if rest else []

    def split(self, text: str) -> list[str]:
        return self.add(text) + self.finish()

    def _first_end(self, text: str) -> int | None:
        return _sentence_end(text)


class Clauses(Sentences):
    """Also cuts within a sentence, where a speaker would pause."""

    _given = 0  # The bytes of the clauses so far.

    def _first_end(self, text: str) -> int | None:
        end, spaces = _sentence_end(text), len(text) - len(text.lstrip())
        lengths = _FIRST_LENGTHS if self._given < _HEAD_START else _LATER_LENGTHS
        for match in _PAUSE.finditer(text, 0, len(text) if end is None else end):
            before = text[spaces : match.end()]
            is_long = len(before.encode()) >= lengths[str(match.lastgroup)]
            if is_long and before.count("[") <= before.count("]"):  # A link must stay whole.
                end = match.end()
                break
        if end is not None:
            self._given += len(text[:end].strip().encode())
        return end


def split_sentences(text: str) -> list[str]:
    """Cut a whole text as a stream of it would be cut."""
    return Sentences().split(text)


def _sentence_end(text: str) -> int | None:
    is_full = len(text) >= MAX_CHARACTERS
    for match in _END.finditer(text):
        # Only the next word shows whether a stop ends the sentence: `"Stop!" she said`.
        word, end = match["next"], match.end()
        if not word:
            return end
        last = text[max(0, end - _LONGEST_ABBREVIATION) : end]
        if word[0].islower() or _NO_END.search(last) or _NUMBERED.fullmatch(text, 0, end):
            continue
        if _MAY_END.search(last):
            if match.end("next") == len(text) and not is_full:
                return None  # More of that word may follow.
            if _GOES_ON.fullmatch(word):
                continue
        return end
    return (text.rfind(" ") + 1 or MAX_CHARACTERS) if is_full else None
