# A language model that uses tools, one of which is the painter. The loop is plain Python.
# omnistage run agent "Paint the mountains at sunset." "What is 123 times 45?"
stages:
  writer:
    type: text
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    defaults: {raw: true, temperature: 0}
  painter:
    type: diffusion
    model: ./painter  # a toy: dawn, noon, sunset or night sky over sea, desert, forest or mountains
    defaults: {num_inference_steps: 3, height: 64, width: 64, max_sequence_length: 8}
  agent:
    type: function
    call: ./agent.py:agent
    calls: [writer, painter]
serve:
  routes:
    chat: {stage: agent, output: agent.value.answer}
