"""Turns logits into tokens and text. Start with `generation.py`, which drives one request.

`sampling.py` picks all of a step's tokens, after `processors.py` has applied the generation
config's bans. An `Answer` limits the choice and produces the text: free text is in `answer.py`, a
list of choices in `choices.py`, and JSON or a regex in `grammar.py`."""
