# Three models on one Spark that has room for one: each loads when a request asks for it.
# To use it, copy it beside Pulumi.yaml and run `pulumi stack select --create library`.
config:
  trtllm:hosts: [spark-a]
  trtllm:gpu: gb10
  trtllm:image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13
  trtllm:models:
    - name: a
      model: nvidia/Qwen3-8B-FP8
      gpuMemory: 60GiB
      load: onDemand
      idleMinutes: 30 # without it, a model sleeps only when another needs its memory
    - name: b
      model: openai/gpt-oss-20b
      gpuMemory: 60GiB
      load: onDemand
      idleMinutes: 30
    - name: c
      model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
      gpuMemory: 60GiB
      load: onDemand
      idleMinutes: 30
  # To keep the weights on another disk or a NAS:
  # trtllm:cacheDir: /mnt/nas/hf
