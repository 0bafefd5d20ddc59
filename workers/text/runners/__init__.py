"""The three ways to compute a step's logits. Start with `runner.py`, their interface.

`packed.py` is the fast path, supported by `slots.py`, `cuda_graphs.py` and `handover.py`.
`padded.py` batches encoder-decoder models, and `stock.py` runs any model through `generate`.
`modes.py` picks one at load, after `probe.py` and `trial.py` have compared it with stock."""
