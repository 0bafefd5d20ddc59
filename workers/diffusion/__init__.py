"""The diffusion engine: step batching for stock diffusers pipelines.

Each output is one unmodified pipeline call, a `Run`, which parks at every denoiser forward. The
engine merges parked forwards that have equal batch keys into one. Read engine.py first, then run.py
and merge.py. layout.py says where the rows are, and verify.py checks merged forwards. pipeline.py
inspects the stock pipeline, state.py keeps one call's changes to the models from the others, and
slices.py lets a long decode give way.

Around that core, load/ builds the pipeline, warmup/ finds out how far its requests can merge, and
output/ collects results. accelerate/, cache/ and parallel/ apply the options for speed and memory,
with the wrappers in calls.py and the description of a transformer in blocks.py.
"""
