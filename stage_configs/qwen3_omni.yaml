# Qwen3-Omni in three stages: text, sound and pictures in; text and speech out. See docs/reference/omni.md.
stages:
  thinker:
    type: omnistage.stage_configs.qwen3_omni:ThinkerOptions
    model: &model Qwen/Qwen3-Omni-30B-A3B-Instruct
  talker:
    type: omnistage.stage_configs.qwen3_omni:TalkerOptions
    model: *model
    inputs: {thoughts: {from: thinker.thoughts, stream: chunk}}
  code2wav:
    type: omnistage.stage_configs.qwen3_omni:Code2WavOptions
    model: *model
    inputs: {codes: talker.codes}
outputs: [thinker, code2wav]
