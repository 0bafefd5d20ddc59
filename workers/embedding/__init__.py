"""The engines of the embedding and rerank stages. Start with `engine.py`, which both extend."""
