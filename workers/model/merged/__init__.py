"""Batches any stock `generate`: each request makes its own call, and the calls share forwards.

Read `merger.py` first: it parks the calls at a layer, and runs that layer once for all of them.
`stack.py` presents their arguments and caches to the layer as one batch. `module_state.py` gives
each call its own copy of what `generate` keeps on modules."""
