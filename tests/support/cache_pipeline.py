"""A user's pipeline that takes a text stage's KV cache for each branch of guidance."""

import torch
from diffusers import StableDiffusionPipeline
from transformers import DynamicCache

QUERIES = [[11, 12, 13, 14]]


class CachePipeline(StableDiffusionPipeline):
    """Encodes a few tokens after the cached ones, with the language model as its text encoder."""

    def __call__(self, kv_cache, negative_kv_cache, num_inference_steps, generator):
        return super().__call__(
            prompt_embeds=self._read(kv_cache),
            negative_prompt_embeds=self._read(negative_kv_cache),
            num_inference_steps=num_inference_steps,
            generator=generator,
        )

    def _read(self, kv_cache):
        cache = DynamicCache(zip(kv_cache["keys"], kv_cache["values"], strict=True))
        queries = torch.tensor(QUERIES, device=self.device)
        return self.text_encoder(queries, cache=cache).last_hidden_state
