"""Makes a diffusion request's output: pictures, video or sound, and previews and trajectories.

gather.py builds the output from the finished runs. Read tracing.py for the rest: its run records
each scheduler step (sampling.py), and has the pipeline itself decode latents (preview_decode.py).
"""
