"""Streams a task's result while `generate` is still making it.

`transcript.py` finds the text that can no longer change, and `speech.py` decodes the codes so far.
`codec.py` finds out at load whether and how that gives the sound of a whole decode."""
