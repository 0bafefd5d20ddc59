"""Kernels for float32 language models on an x86 CPU, and a replay of whole decode steps on them.

torch has no fast CPU kernel for paged attention or for 4-bit and 8-bit weights, and Python takes
longer than the arithmetic in a small model's step. Read `kernels.c` first. `library.py` compiles
and calls it, `weights.py` lays out a linear layer for it, and `replay.py` is the CPU's counterpart
of a CUDA graph. Without a C compiler, the callers use torch's own kernels."""
