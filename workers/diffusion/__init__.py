"""The diffusion engine: step batching for stock diffusers pipelines."""
