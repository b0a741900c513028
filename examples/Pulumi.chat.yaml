# The Spark pair for a chat client: long prompts, sampling, and parsed reasoning and tool calls.
# To use it, copy it beside Pulumi.yaml and run `pulumi stack select --create chat`.
config:
  trtllm:hosts:
    - name: spark-a
      ssh: spark-a
    - name: spark-b
      ssh: spark-b
  trtllm:gpu: gb10
  trtllm:image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12
  trtllm:model: nvidia/Qwen3-235B-A22B-FP4
  trtllm:speculative:
    method: eagle3
    model: nvidia/Qwen3-235B-A22B-Eagle3
    draftLength: 3
  trtllm:contextLength: 32768
  trtllm:serve:
    port: 8355
    maxNumTokens: 4096 # the size of a chunk; longer prompts take several
    maxBatchSize: 4
  trtllm:options:
    enable_autotuner: false
    speculative_config:
      allow_advanced_sampling: true # without it, Eagle3 ignores temperature
    cuda_graph_config:
      max_batch_size: 4
    kv_cache_config:
      free_gpu_memory_fraction: 0.8 # the GPU shares its memory with the host
      enable_block_reuse: false
  # For clients on other machines, run `pulumi config set --secret apiKey` and add:
  # trtllm:expose: lan
