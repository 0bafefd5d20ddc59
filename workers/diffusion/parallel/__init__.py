"""Splits a stock pipeline's work and weights over a replica's ranks, for the `parallel` option.

Every rank runs the whole `__call__` of every request, so no argument is ever sent. Read plan.py
first, which applies the modes, and then forward.py, which runs one forward under them (and splits
rows, for `data` and `cfg`). The other modes are in sequence.py and ring.py (`ulysses`, `ring`),
sharding.py (`tensor`, `hsdp`), blocks.py (`pipeline`) and tiles.py (`vae`).
"""
