# Paints n pictures, scores each against the prompt, and keeps the best.
# omnistage run best_of_n "sunset sky over mountains"
stages:
  painter:
    type: diffusion
    model: ./painter  # a toy: dawn, noon, sunset or night sky over sea, desert, forest or mountains
    inputs: {prompt: request.prompt}
    defaults: {n: 4, num_inference_steps: 3, height: 64, width: 64, max_sequence_length: 8}
  judge:
    type: task
    task: zero-shot-image-classification
    # SigLIP scores a label by itself. CLIP's scores sum to 1, so it would need rival labels.
    model: google/siglip-base-patch16-224
    inputs:
      image: {from: painter.images, each: true}
      candidate_labels: {from: request.prompt, transform: ./best_of_n.py:only_label}
  best:
    type: function
    call: ./best_of_n.py:best
    inputs: {images: painter.images, seeds: painter.seeds, scores: judge.score}
outputs: [best]
