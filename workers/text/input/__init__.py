"""Turns a request's prompt, messages, media or embeddings into tokens. Start with `prompt.py`.

`processor.py` makes the model's inputs for pictures, sound and video, which `decoding.py` reads, on
the thread of `preparation.py`. `template.py` renders the chat template, and `fitting.py` drops the
oldest turns of a conversation that is too long."""
