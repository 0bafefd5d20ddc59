"""The two ways to compute a step's logits. Start with `runner.py`, their interface.

`packed.py` is the fast path, supported by `graphs.py` and `handover.py`. `merged.py` batches any
model's own `generate`. `modes.py` picks one at load, after `packed_probe.py` and `merged_probe.py`
have compared it with stock in a trial (`trial.py`).

A prompt with media first goes to `encoders.py`, which `encoders_probe.py` checks. Either runner
then reads it in steps that `slices.py` cuts, the fast path through `stock_prefill.py`."""
