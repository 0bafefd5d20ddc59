# Qwen expands an idea into an image prompt, and SD-Turbo paints it in one step.
# About 4 GB of downloads. Not yet run with these weights.
stages:
  writer:
    type: text
    model: Qwen/Qwen2.5-0.5B-Instruct
    system: Rewrite the idea as one vivid image prompt of at most 40 words. Answer with the prompt alone.
    optional: true
    defaults: {max_tokens: 64, temperature: 0.7, stop: "\n"}
  painter:
    type: diffusion
    model: stabilityai/sd-turbo
    load_kwargs: {variant: fp16}
    inputs: {prompt: [writer.text, request.prompt]}
    defaults: {num_inference_steps: 1, guidance_scale: 0, height: 512, width: 512}
