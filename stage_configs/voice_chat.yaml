# A spoken question gets a spoken answer, which starts while the rest is still being written.
# Needs the `piper` extra.  omnistage run voice_chat --file audio=question.wav
stages:
  has_sound:
    type: function
    call: ./voice_chat.py:has_sound
    inline: true
    speculative: true  # it has no side effects, so it may start while a pause is being confirmed
    inputs: &sound
      audio: request.audio
      messages: [request.messages, request.history]
  listener:
    type: task
    task: automatic-speech-recognition
    model: openai/whisper-tiny
    when: has_sound.value
    inputs: *sound
    defaults: {language: en, num_beams: 1}  # the pipeline's own 5 beams hear better, and slower
  question:  # what was typed and what was said, in this turn and in earlier ones
    type: function
    call: ./voice_chat.py:question
    inline: true
    speculative: true
    inputs:
      typed: request.prompt
      history: request.history
      messages: request.messages
      heard: {from: listener.value, optional: true}
  writer:
    type: text
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    system: You are a voice assistant. Answer in short, plain sentences.
    inputs:
      prompt: question.value.prompt
      history: {from: question.value.history, optional: true}
      messages: {from: question.value.messages, optional: true}
    defaults: {max_tokens: 160, temperature: 0, repetition_penalty: 1.1}
  voice:
    type: function
    call: ./voice_chat.py:Voice
    init_kwargs: {voice: en_US-ljspeech-medium}
    inputs:
      text: {from: writer.text, stream: sentence, each: true}
  answer:
    type: function
    call: ./voice_chat.py:join
    inputs: {clips: voice.value}
outputs: [listener, writer, answer]
