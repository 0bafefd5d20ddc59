"""Turns a request's prompt, messages, media or embeddings into tokens. Start with `prompt.py`.

The openai engine also uses `messages.py`, so that file must not import a model library."""
