# Qwen3-235B with Eagle3 speculative decoding, across two DGX Sparks joined by a QSFP cable.
# Every key is described in docs/settings.md.
config:
  trtllm:hosts:
    - name: spark-a # the first host is the head
      ssh: spark-a # an ssh_config alias, or [user@]host[:port]
      # The cabled ports are found by themselves. To choose the addresses, give them on both hosts:
      # fabric: {enp1s0f1np1: 192.168.200.12/24, enP2p1s0f1np1: 192.168.201.14/24}
    - name: spark-b
      ssh: spark-b
  trtllm:gpu: gb10
  trtllm:image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12
  trtllm:model: nvidia/Qwen3-235B-A22B-FP4
  trtllm:speculative:
    method: eagle3
    model: nvidia/Qwen3-235B-A22B-Eagle3
    draftLength: 3
  trtllm:serve:
    port: 8355
    tensorParallel: 2
    maxNumTokens: 1024 # also the longest prompt, unless you set trtllm:contextLength
  trtllm:options: # TensorRT-LLM's own YAML, in its own spelling
    enable_attention_dp: false
    disable_overlap_scheduler: false
    enable_autotuner: false
    enable_chunked_prefill: false
    cuda_graph_config:
      max_batch_size: 1
    kv_cache_config:
      free_gpu_memory_fraction: 0.9
      enable_block_reuse: false
