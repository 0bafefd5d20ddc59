"""Code that all engines with a torch model share. Start with `engine.py`, their base class.

`wrapping.py` wraps a stock method, `parking.py` pauses a stock call, `rows.py` joins and splits
batches, and `tolerance.py` compares a fast path with the stock library. `packed/` runs a decoder on
many requests in one forward, `merged/` batches any `generate`, and `native/` has the CPU's kernels.
`control/` handles adapters, sleep and weight updates. This file, `parking.py` and `reasoning.py`
import no model library, because the function and openai engines use them."""
