"""Options that make a diffusion stage faster or smaller, while its requests still share steps.

Read speedups.py first, which applies them in order: attention.py, the step caches in ../cache,
compiling.py, offload.py, prompt_cache.py, and the parallel modes in ../parallel.
"""
