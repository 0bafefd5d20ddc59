# Qwen expands an idea into an image prompt, and FLUX.1-schnell paints it in four steps.
# About 40 GB of downloads and of GPU memory. The painter is gated: accept its terms on its model
# page, then `hf auth login`. Not yet run with these weights.
stages:
  writer:
    type: text
    model: Qwen/Qwen3-1.7B
    system: Rewrite the idea as one vivid image prompt of at most 40 words. Answer with the prompt alone.
    chat_template_kwargs: {enable_thinking: false}
    optional: true
    kv_cache_memory: 1GiB
    defaults: {max_tokens: 64, temperature: 0.7, stop: "\n"}
  painter:
    type: diffusion
    model: black-forest-labs/FLUX.1-schnell
    max_batch_size: 4
    inputs: {prompt: [writer.text, request.prompt]}
    defaults:
      num_inference_steps: 4
      guidance_scale: 0
      max_sequence_length: 256
      height: 1024
      width: 1024
