# A story becomes scenes, each scene a caption, and their pictures one contact sheet.
# omnistage run storyboard "We sailed at first light. By noon we rode camels. We slept in the pines."
stages:
  scenes:
    type: function
    call: ./storyboard.py:scenes
    inputs: {story: request.prompt}
    defaults: {most: 4}
  writer:
    type: text
    model: HuggingFaceTB/SmolLM2-135M-Instruct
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
    inputs:
      prompt: {from: scenes.value, each: true}
    defaults:
      raw: true
      temperature: 0
      # All that `caption` can put into the painter's words. With a real painter, drop this and `caption`.
      regex: " (dawn|daybreak|sunrise|morning|noon|midday|afternoon|sunny|bright|blue|sunset|evening|dusk|night|midnight|moonlit) sky over (sea|desert|forest|mountains)"
  caption:
    type: function
    call: ./quickstart.py:caption
    inputs:
      text: {from: writer.text, each: true}
  painter:
    type: diffusion
    model: ./painter
    inputs:
      prompt: {from: caption.value, each: true}
    defaults: {num_inference_steps: 3, height: 64, width: 64, max_sequence_length: 8}
  sheet:
    type: function
    call: ./storyboard.py:contact_sheet
    inputs: {pictures: painter.images.0, titles: scenes.value}
outputs: [caption, painter, sheet]
