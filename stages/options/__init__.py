"""The config options that all stage types share, and the declarations that a type makes.

Read `common.py` first: `StageOptions` is the base class of every stage type. `edges.py`,
`launch.py`, `parallel.py`, `quantization.py`, `serving.py` and `sessions.py` hold groups of
options, and `convert.py` turns plain data into them. `schemas.py` describes a stage's arguments,
`outputs.py` its outputs, and `lora.py` its adapters. The built-in types are in `../types/`.

A field's docstring is its row in docs/reference/config.md.
"""
