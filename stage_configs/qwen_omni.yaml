# Qwen2.5-Omni in three stages: text, sound and pictures in; text and speech out. See docs/reference/omni.md.
stages:
  thinker:
    type: omnistage.stage_configs.qwen_omni:ThinkerOptions
    model: &model Qwen/Qwen2.5-Omni-3B
    # The model was trained to speak under exactly this system message.
    system: >-
      You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of
      perceiving auditory and visual inputs, as well as generating text and speech.
  talker:
    type: omnistage.stage_configs.qwen_omni:TalkerOptions
    model: *model
    inputs: {thoughts: {from: thinker.thoughts, stream: chunk}}
  token2wav:
    type: omnistage.stage_configs.qwen_omni:Token2WavOptions
    model: *model
    inputs: {codes: talker.codes, speaker: talker.speaker, random_state: talker.random_state}
outputs: [thinker, token2wav]
