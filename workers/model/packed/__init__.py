"""Runs a stock transformers decoder on many requests in one forward, with no padding.

Read `attention.py` first: it has the packed forward. `cache.py` stores the keys and values in
pages, and `batch.py` says which pages one forward uses. `decoder.py` wraps them for plugins, and
the text engine's `PackedRunner` is the other caller."""
