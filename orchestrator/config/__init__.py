"""A pipeline's description: how it is read and checked, and how requests are checked against it.

Read `schema.py` first: `load_config` turns what `loading.py` has read into a `Config`. `graph.py`
indexes its edges, whose sources `references.py` parses. `arguments.py` checks each request. The
options of a stage are declared in `stages/options/` and `stages/types/`.
"""
