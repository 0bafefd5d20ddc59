"""The code that runs inside a stage's process.

`__main__.py` sets the process up, and `serve.py` loads the stage type's engine. `runtime/` has the
loop that drives every engine: read `runtime/loop.py` first. `function/`, `text/`, `diffusion/`,
`task/`, `embedding/` and `openai/` hold the stage types' engines. `model/` has what the model
engines share, `ranks/` runs one replica as several processes, and `checkpoints/` pins the files
that they load. `standby.py` imports an engine ahead of time, and `nested.py` walks nested arguments
and outputs.
"""
