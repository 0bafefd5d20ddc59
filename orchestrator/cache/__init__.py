"""The result cache: a stage's output is reused if nothing that decides it has changed.

Read `results.py` first: it stands between a stage request and its pool. `keys.py` lists what
decides an output, and `store.py` keeps the entries in a folder that several processes may share.
A worker reports its own part of the key, in workers/checkpoints/identity.py.
"""
