"""Pictures, sound and video in a prompt. Start with `processor.py`, which makes the model's inputs.

`decoding.py` reads clips and videos for it, on the thread of `preparation.py`. `encoders.py` runs
the model's encoders in steps of their own and caches the results, as far as `probe.py` has found
that to equal stock."""
