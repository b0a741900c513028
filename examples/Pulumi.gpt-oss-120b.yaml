# gpt-oss-120b across two DGX Sparks.
# To use it, copy it beside Pulumi.yaml and run `pulumi stack select --create gpt-oss-120b`.
config:
  trtllm:hosts:
    - name: spark-a
      ssh: spark-a
    - name: spark-b
      ssh: spark-b
  trtllm:gpu: gb10
  trtllm:image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13
  trtllm:model: openai/gpt-oss-120b
  trtllm:serve:
    port: 8355
    maxNumTokens: 8192 # start-up runs a batch of this size, so more needs more memory
    maxBatchSize: 4
    trustRemoteCode: true
  trtllm:options:
    allreduce_strategy: NCCL # keeps off the symmetric all-reduce, which GB10 lacks
    disable_overlap_scheduler: true
    cuda_graph_config:
      enable_padding: true
    kv_cache_config:
      free_gpu_memory_fraction: 0.8 # the GPU shares its memory with the host
