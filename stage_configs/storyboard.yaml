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
      The sailor steered by starlight. -> night sky over sea
      A rooster woke them by the oaks. -> morning sky over forest
      Behind the peak, the sun was going down. -> sunset sky over mountains
      They ate lunch on the hot sand, far from any water. -> midday sky over desert
      An owl watched from the dark trees. -> night sky over forest
      Before breakfast, she began to climb the ridge. -> morning sky over mountains
      At the end of the day the boat came home. -> evening sky over sea
      The caravan camped under the moon. -> night sky over desert
      {prompt} ->
    inputs:
      prompt: {from: scenes.value, each: true}
    defaults:
      raw: true
      temperature: 0
      # All that the embedded painter knows. With a real painter, drop this and `caption`.
      regex: " (dawn|morning|sunrise|noon|midday|sunset|evening|dusk|night|midnight) sky over (sea|desert|forest|mountains)"
  caption:
    type: function
    call: ./quickstart.py:caption
    inputs:
      sentence: {from: scenes.value, each: true}
      suggestion: {from: writer.text, each: true}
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
