"""The engine of `type: function` stages, which run the user's own Python code.

Read `engine.py` first. It builds on `coroutines.py`, which runs async functions between steps.
`reader.py` is the iterator that a function gets for a streamed input, and `handles.py` has what
it gets for its `calls`. `hooks.py` is the hidden stage that runs the functions of `when`, `unless`
and `each`.
"""
