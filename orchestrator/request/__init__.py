"""One request's path through the graph.

Read `state.py` first. `RequestState` is a state machine that does no I/O: it takes inputs and
produces the actions in `actions.py`. `runner.py` performs those actions and feeds the outcomes
back. A stage that is under way is a node (`nodes.py`, `map.py`, `conditions.py`), and `streams.py`
carries chunks between nodes. A new kind of edge is declared in `stages/options/edges.py`, wired in
`config/graph.py`, and run by a new `Node` that `RequestState._node_for` picks.

`admission.py` decides when a request may start. `many.py` is `generate_many`. `sentences.py` cuts
streamed text, and `spoken.py` and `markup.py` prepare it for a voice.
"""
