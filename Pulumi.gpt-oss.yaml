# gpt-oss-20b on one DGX Spark, with the image and options of NVIDIA's recipe.
# Every key is described in docs/settings.md.
config:
  trtllm:hosts:
    - name: spark-a
      ssh: spark-a # an ssh_config alias, or [user@]host[:port]
  trtllm:gpu: gb10
  trtllm:image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13
  trtllm:model: openai/gpt-oss-20b
  trtllm:serve:
    port: 8355
    maxBatchSize: 64
    trustRemoteCode: true
  trtllm:options: # TensorRT-LLM's own YAML, in its own spelling
    disable_overlap_scheduler: true
    cuda_graph_config:
      enable_padding: true
    kv_cache_config:
      free_gpu_memory_fraction: 0.9
