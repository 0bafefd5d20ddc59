# A sentence becomes a caption, and the embedded toy model paints it. Runs on a laptop's CPU.
stages:
  writer:
    type: text
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    # A model this small follows examples far better than it follows instructions.
    template: |-
      a sailor steering by starlight -> night sky over sea
      a rooster crows by the pines -> morning sky over forest
      the sun sets behind a peak -> sunset sky over mountains
      {prompt} ->
    defaults:
      raw: true
      temperature: 0
      choices:  # what the model may write: the caption that stands for it
        dawn sky over sea: dawn sky over sea
        dawn sky over desert: dawn sky over desert
        dawn sky over forest: dawn sky over forest
        dawn sky over mountains: dawn sky over mountains
        morning sky over sea: dawn sky over sea
        morning sky over desert: dawn sky over desert
        morning sky over forest: dawn sky over forest
        morning sky over mountains: dawn sky over mountains
        sunrise sky over sea: dawn sky over sea
        sunrise sky over desert: dawn sky over desert
        sunrise sky over forest: dawn sky over forest
        sunrise sky over mountains: dawn sky over mountains
        noon sky over sea: noon sky over sea
        noon sky over desert: noon sky over desert
        noon sky over forest: noon sky over forest
        noon sky over mountains: noon sky over mountains
        midday sky over sea: noon sky over sea
        midday sky over desert: noon sky over desert
        midday sky over forest: noon sky over forest
        midday sky over mountains: noon sky over mountains
        sunny sky over sea: noon sky over sea
        sunny sky over desert: noon sky over desert
        sunny sky over forest: noon sky over forest
        sunny sky over mountains: noon sky over mountains
        sunset sky over sea: sunset sky over sea
        sunset sky over desert: sunset sky over desert
        sunset sky over forest: sunset sky over forest
        sunset sky over mountains: sunset sky over mountains
        evening sky over sea: sunset sky over sea
        evening sky over desert: sunset sky over desert
        evening sky over forest: sunset sky over forest
        evening sky over mountains: sunset sky over mountains
        dusk sky over sea: sunset sky over sea
        dusk sky over desert: sunset sky over desert
        dusk sky over forest: sunset sky over forest
        dusk sky over mountains: sunset sky over mountains
        night sky over sea: night sky over sea
        night sky over desert: night sky over desert
        night sky over forest: night sky over forest
        night sky over mountains: night sky over mountains
        midnight sky over sea: night sky over sea
        midnight sky over desert: night sky over desert
        midnight sky over forest: night sky over forest
        midnight sky over mountains: night sky over mountains
  caption:
    type: function
    call: ./quickstart.py:caption
    inputs: {sentence: request.prompt, suggestion: writer.text}
  painter:
    type: diffusion
    model: ./painter
    inputs: {prompt: caption.value}
    defaults: {num_inference_steps: 3, height: 64, width: 64, max_sequence_length: 8}
