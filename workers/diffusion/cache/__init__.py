"""Step caches, which skip blocks of a denoiser while its input barely changes between steps.

diffusers keeps a cache's state on the shared model. Here each run has its own, so that caches work
inside a merged forward. Read per_run.py first, which does that. stock.py adapts diffusers' caches,
residual.py implements two more, and install.py applies the one that a stage's options choose.
"""
