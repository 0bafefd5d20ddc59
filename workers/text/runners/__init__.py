"""The two ways to compute a step's logits. Start with `runner.py`, their interface.

`packed.py` is the fast path, supported by `graphs.py` and `handover.py`. `merged.py` batches any
model's own `generate`. `modes.py` picks one at load, after `packed_probe.py` and `merged_probe.py`
have compared it with stock in a trial (`trial.py`). Both read a prompt with media in steps that
`slices.py` cuts, and the fast path does so through `stock_prefill.py`."""
