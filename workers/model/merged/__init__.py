"""Batches any stock `generate`: each request makes its own call, and the calls share forwards.

Read `merger.py` first: it parks the calls at a layer, and runs that layer once for all of them.
`stack.py` presents their arguments and caches to the layer as one batch, `ragged.py` spares it the
padding of their keys, and `verdicts.py` checks it against stock. `module_state.py` gives each call
its own copy of what `generate` keeps on modules. `steps.py` cuts a call into steps, `inner.py`
batches a depth decoder's whole loop, and `engine.py` serves such calls as a stage."""
