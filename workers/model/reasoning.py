"""Separates a leading `<think>` block from the answer, in text that arrives in chunks."""

THINK, END_THINK = "<think>", "</think>"


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


class ReasoningSplitter:
    """Passes the answer through, and collects the reasoning before it.

    The result does not depend on how the text is cut into chunks. `thinking` is true inside the
    block; start with it set if the prompt has opened one."""

    def __init__(self, thinking: bool = False) -> None:
        self.thinking = self._block_seen = thinking
        self.chunks: list[str] = []  # The reasoning. Callers may add some that arrived separately.
        self._blanks: list[str] = []  # Leading whitespace, kept only if there is no reasoning.
        self._held = ""  # Text that may be the start of a tag.
        self._in_answer = False
        self._taken = 0  # The chunks that `take_reasoning` has seen.
        self._gap: str | None = None  # The white space after what it has returned, if anything.

    @property
    def reasoning(self) -> str:
        return "".join(self.chunks).strip()

    def is_reasoning(self, text: str) -> bool:
        """Return whether a text that came next would start inside the block."""
        return self.thinking

    def take_reasoning(self) -> str:
        """Return what has been added to `reasoning` since the last call."""
        text, self._taken = "".join(self.chunks[self._taken :]), len(self.chunks)
        text = text.lstrip() if self._gap is None else self._gap + text
        if text:
            self._gap = text[len(text.rstrip()) :]
        return text.rstrip()

    @property
    def undecided(self) -> str:
        """The text that is held back because a block may still open."""
        return "" if self._in_answer or self.chunks else "".join(self._blanks) + self._held

    def add(self, text: str, last: bool) -> str:
        """Return the new text of the answer. With `last`, nothing is held back."""
        if self._in_answer:
            return text
        text, self._held = self._held + text, ""
        if not self._block_seen and text.lstrip().startswith(THINK):
            text = text.lstrip().removeprefix(THINK)
            self.thinking = self._block_seen = True
        if self.thinking:
            thought, end, text = text.partition(END_THINK)
            if not end and not last:
                thought, self._held = thought[: -len(END_THINK)], thought[-len(END_THINK) :]
            self.chunks.append(thought)
            if not end:
                return ""
            self.thinking = False
        start = text.lstrip()
        self._blanks.append(text.removesuffix(start))
        may_open = not self._block_seen and THINK.startswith(start)
        if (may_open or not start) and not last:
            self._held = start
            return ""
        self._in_answer = True
        return start if self.chunks else "".join(self._blanks) + start
