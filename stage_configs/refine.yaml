# Paints until SigLIP's score for the prompt passes a threshold, with more steps at each try.
# omnistage run refine "sunset sky over mountains"
stages:
  painter:
    type: diffusion
    model: ./painter  # a toy: dawn, noon, sunset or night sky over sea, desert, forest or mountains
    defaults: {height: 64, width: 64, max_sequence_length: 8}
  judge:
    type: task
    task: zero-shot-image-classification
    # SigLIP scores a label by itself. CLIP's scores sum to 1, so it would need rival labels.
    model: google/siglip-base-patch16-224
  refine:
    type: function
    call: ./refine.py:refine
    calls: [painter, judge]
    max_calls: 64
serve:
  routes:
    images: {stage: painter, output: refine.value.image}
