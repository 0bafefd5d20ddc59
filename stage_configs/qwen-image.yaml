# Qwen expands an idea into an image prompt, and Qwen-Image paints it.
# About 66 GB of downloads; wants an 80 GB GPU. Not yet run with these weights.
stages:
  writer:
    type: text
    model: Qwen/Qwen3-4B-Instruct-2507
    system: >-
      Rewrite the idea as one detailed image prompt of at most 100 words. Put any words that the
      picture should show in quotes. Answer with the prompt alone.
    optional: true
    kv_cache_memory: 1GiB
    defaults: {max_tokens: 192, temperature: 0.7}
  painter:
    type: diffusion
    model: Qwen/Qwen-Image
    max_batch_size: 4
    inputs: {prompt: [writer.text, request.prompt]}
    defaults:
      num_inference_steps: 50
      true_cfg_scale: 4
      negative_prompt: " "
      height: 1328
      width: 1328
