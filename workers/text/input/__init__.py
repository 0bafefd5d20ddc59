"""Turns a request's prompt, messages, media or embeddings into tokens. Start with `prompt.py`.

`processor.py` makes the model's inputs for pictures, sound and video, which `decoding.py` reads, on
the thread of `preparation.py`.

The openai engine also uses `messages.py`, so that file must not import a model library."""
