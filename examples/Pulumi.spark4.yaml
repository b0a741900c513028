# Qwen3-235B across four DGX Sparks on a switch. The tensor parallel size follows from the hosts.
# To use it, copy it beside Pulumi.yaml and run `pulumi stack select --create spark4`.
config:
  trtllm:hosts:
    - name: spark-a
      ssh: spark-a
    - name: spark-b
      ssh: spark-b
    - name: spark-c
      ssh: spark-c
    - name: spark-d
      ssh: spark-d
  trtllm:gpu: gb10
  trtllm:image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12
  trtllm:model: nvidia/Qwen3-235B-A22B-FP4
  trtllm:speculative:
    method: eagle3
    model: nvidia/Qwen3-235B-A22B-Eagle3
    draftLength: 3
  trtllm:serve:
    port: 8355
    maxNumTokens: 4096
  trtllm:options:
    enable_autotuner: false
    cuda_graph_config:
      max_batch_size: 1
    kv_cache_config:
      free_gpu_memory_fraction: 0.8
      enable_block_reuse: false
