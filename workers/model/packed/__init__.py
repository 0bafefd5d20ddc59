"""Runs a stock transformers decoder on many requests in one forward, with no padding.

Read `attention.py` first: it has the packed forward. `cache.py` stores the keys and values.
`decoder.py` wraps both for plugins, and the text engine's `PackedRunner` is the other caller."""
