"""A pipeline's description: how it is read and checked, and how requests are checked against it.

Read `schema.py` first: `load_config` turns what `loading.py` has read into a `Config`. `graph.py`
indexes its edges, whose sources `references.py` parses, and `calls.py` checks its `calls`.
`objects.py` reads a config that is written in Python. `arguments.py` checks each request. The
top-level keys are in `document.py`, and those of a stage in `stages/options/` and `stages/types/`.
"""
