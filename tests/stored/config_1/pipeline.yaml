# A config in format 1, as the first release read it. Do not edit it.
stages:
  listener:
    type: task
    model: openai/whisper-tiny
    task: automatic-speech-recognition
    when: request.audio
    inputs: {audio: request.audio}
    optional: true
    inline: true
  writer:
    type: text
    model: Qwen/Qwen3-0.6B
    revision: main
    trust_remote_code: false
    dtype: bfloat16
    load_kwargs: {local_files_only: true}
    system: You describe pictures.
    template: "Describe {prompt}"
    chat_template_kwargs: {enable_thinking: false}
    max_model_len: 2048
    kv_cache_memory: 512MiB
    prefix_reuse: false
    prefill_chunk: 256
    cuda_graphs: false
    lora_path: someone/adapter
    lora_scale: 0.5
    max_cpu_loras: 2
    inputs:
      prompt: [listener.text, request.prompt]
    defaults: {max_tokens: 64, temperature: 7e-1, top_p: 0.9, stop: ["\n\n"], seed: 3}
    replicas: 2
    per_replica:
      - {device: "cuda:0"}
      - {device: "cuda:1", env: {ROLE: second}}
    max_batch_size: 8
    threads: 2
    init_timeout: 900
    step_timeout: 120
    stall_timeout: 30
    heartbeat_timeout: 20
    retries: 1
    max_restarts: 3
    restart_backoff: 1.5
    max_payload: 64MB
    env: {TOKENIZERS_PARALLELISM: "false"}
    worker_extension: ./steps.py:Probe
  editor:
    type: openai
    base_url: http://127.0.0.1:8080/v1
    model: editor
    api_key_env: EDITOR_KEY
    headers: {X-Team: pictures}
    start_wait: 5
    read_timeout: 60
    connect_timeout: 3
    http_retries: 1
    http_backoff: 2
    when: {from: writer.text, call: "./steps.py:is_long"}
    inputs: {prompt: writer.text}
    defaults: {max_tokens: 32, extra_body: {top_k: 5}}
  painter:
    type: diffusion
    model: black-forest-labs/FLUX.1-schnell
    variant: fp16
    devices: [2, 3]
    parallel: {data: 2}
    scheduler: FlowMatchEulerDiscreteScheduler
    scheduler_config: {use_dynamic_shifting: false}
    flow_shift: 3
    components:
      vae: {model: madebyollin/taef1, class: AutoencoderTiny}
    vae_slicing: true
    vae_tiling: true
    warmup: a harbour
    rows_per_step: 4
    prompt_cache_memory: 1GiB
    inputs:
      prompt: {from: [editor.text, writer.text], each: "./steps.py:lines"}
    defaults: {n: 2, num_inference_steps: 4, height: 512, width: 512}
  sketcher:
    type: diffusion
    model: Qwen/Qwen-Image
    unless: {from: request.style, equals: photo}
    quantization: {transformer: int8}
    cache: {type: db, threshold: .inf, compute_steps: "0-3,8"}
    attention: {self: native_flash, skip_steps: [0, 1]}
    offload: model
    pin_memory: false
    inputs: {prompt: writer.text}
  scorer:
    type: function
    call: ./steps.py:Scorer
    init_kwargs: {scale: 2}
    batched: true
    batch_key: ./steps.py:width
    launcher: ray
    resources: {cpus: 1, gpus: 0.5, memory: 1GB, custom: {fast: 1}}
    inputs:
      image: {from: painter.images.0, each: true}
    defaults: {offset: 1}
  speaker:
    type: function
    address: ["tcp://127.0.0.1:7001", "tcp://127.0.0.1:7002"]
    connect_timeout: 5
    inputs:
      text: {from: writer.text, stream: sentence, size: 2, each: true}
outputs: [writer, painter, scorer]
max_requests: 1000
max_active: 32
drain_timeout: 10
serve:
  model: pictures
  routes:
    chat: {stage: writer}
    images: {stage: painter, revised_prompt: writer.text, fields: {style: request.style}}
    videos: false
  max_body: 8MiB
  max_pixels: 1048576
  max_steps: 50
  max_n: 4
  max_stored: 256MiB
  keep_seconds: 600
  allow_media_from: ["https://media.example.com/"]
  allow_paths_in: [editor.extra_body]
  allow_origins: ["https://app.example.com"]
