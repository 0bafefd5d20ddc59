# A sentence becomes a caption, and the embedded toy model paints it. Runs on a laptop's CPU.
stages:
  writer:
    type: text
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    # A model this small follows examples far better than it follows instructions.
    template: |-
      the sun rises over the trees -> sunrise sky over forest
      a sunny meadow by the oaks -> sunny sky over forest
      a summit at noon -> noon sky over mountains
      peaks at midnight -> midnight sky over mountains
      a blazing sun over the Gobi -> bright sky over desert
      the sun beats down on the sand -> noon sky over desert
      dunes at dusk -> dusk sky over desert
      we slept on a cliff -> night sky over mountains
      first light over the bay -> dawn sky over sea
      maples at twilight -> dusk sky over forest
      {prompt} ->
    defaults:
      raw: true
      temperature: 0
      # With several words for each sky, the model can repeat the one that the sentence has.
      choices: [
        dawn sky over sea, dawn sky over desert, dawn sky over forest, dawn sky over mountains,
        daybreak sky over sea, daybreak sky over desert, daybreak sky over forest, daybreak sky over mountains,
        sunrise sky over sea, sunrise sky over desert, sunrise sky over forest, sunrise sky over mountains,
        morning sky over sea, morning sky over desert, morning sky over forest, morning sky over mountains,
        noon sky over sea, noon sky over desert, noon sky over forest, noon sky over mountains,
        midday sky over sea, midday sky over desert, midday sky over forest, midday sky over mountains,
        afternoon sky over sea, afternoon sky over desert, afternoon sky over forest, afternoon sky over mountains,
        sunny sky over sea, sunny sky over desert, sunny sky over forest, sunny sky over mountains,
        bright sky over sea, bright sky over desert, bright sky over forest, bright sky over mountains,
        blue sky over sea, blue sky over desert, blue sky over forest, blue sky over mountains,
        sunset sky over sea, sunset sky over desert, sunset sky over forest, sunset sky over mountains,
        evening sky over sea, evening sky over desert, evening sky over forest, evening sky over mountains,
        dusk sky over sea, dusk sky over desert, dusk sky over forest, dusk sky over mountains,
        night sky over sea, night sky over desert, night sky over forest, night sky over mountains,
        midnight sky over sea, midnight sky over desert, midnight sky over forest, midnight sky over mountains,
        moonlit sky over sea, moonlit sky over desert, moonlit sky over forest, moonlit sky over mountains,
      ]
  caption:  # the painter knows one word for each sky, so "morning" becomes "dawn"
    type: function
    call: ./quickstart.py:caption
    inputs: {text: writer.text}
  painter:
    type: diffusion
    model: ./painter
    inputs: {prompt: caption.value}
    defaults: {num_inference_steps: 3, height: 64, width: 64, max_sequence_length: 8}
