# Qwen expands an idea into an image prompt, and SDXL paints it.
# About 10 GB of downloads; wants a GPU. Not yet run with these weights.
stages:
  writer:
    type: text
    model: Qwen/Qwen2.5-1.5B-Instruct
    system: Rewrite the idea as one vivid image prompt of at most 40 words. Answer with the prompt alone.
    optional: true
    kv_cache_memory: 1GiB
    defaults: {max_tokens: 64, temperature: 0.7, stop: "\n"}
  painter:
    type: diffusion
    model: stabilityai/stable-diffusion-xl-base-1.0
    load_kwargs: {variant: fp16}
    max_batch_size: 8
    inputs: {prompt: [writer.text, request.prompt]}
    defaults: {num_inference_steps: 30, guidance_scale: 5, height: 1024, width: 1024}
