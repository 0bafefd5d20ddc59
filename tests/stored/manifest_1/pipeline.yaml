stages:
  writer:
    type: text
    model: ./model
    device: cpu
    inline: true
    inputs: {prompt: request.prompt}
    defaults: {max_tokens: 3, temperature: 0}
  stamp:
    type: function
    call: ./steps.py:stamp
    inline: true
    max_batch_size: 2
    inputs: {prompt: request.prompt, text: writer.text, image: request.image}
