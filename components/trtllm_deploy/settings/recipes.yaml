# The recipes that ship with the package: NAME, then GPU, then settings. See docs/recipes.md.
#
# Stacks refer to these by name, so the settings of a released recipe never change. To correct one,
# add it under a new name, such as NAME-v2. A test pins the digest of each.

# DGX Spark, from NVIDIA's playbooks.

gpt-oss-20b:
  gb10: &spark
    source: https://github.com/NVIDIA/dgx-spark-playbooks/blob/0db7c14/nvidia/trt-llm/README.md
    image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13
    model: openai/gpt-oss-20b
    serve: &spark-serve {maxBatchSize: 64, trustRemoteCode: true}
    options:
      disable_overlap_scheduler: true
      cuda_graph_config: {enable_padding: true}
      kv_cache_config: {free_gpu_memory_fraction: 0.9}
  h100:
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/deployment-guide/deployment-guide-for-gpt-oss-on-trtllm.md
    note: The smaller model on one GPU, without the source's batch limits, and with its whole context.
    firstImage: 1.3.0rc3
    image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13
    model: openai/gpt-oss-20b
    contextLength: 131072
    options: {enable_chunked_prefill: true, cuda_graph_config: {enable_padding: true}}

llama-3.1-8b-nvfp4:
  gb10: {<<: *spark, model: nvidia/Llama-3.1-8B-Instruct-FP4}

llama-3.1-8b-fp8:
  gb10: &listed
    <<: *spark
    model: nvidia/Llama-3.1-8B-Instruct-FP8
    note: The source lists this model as supported; the options are those of its Llama example.

llama-3.3-70b-nvfp4:
  gb10: {<<: *listed, model: nvidia/Llama-3.3-70B-Instruct-FP4}

llama-4-scout-nvfp4:
  gb10: {<<: *listed, model: nvidia/Llama-4-Scout-17B-16E-Instruct-FP4}

phi-4-reasoning-plus-fp8:
  gb10: {<<: *listed, model: nvidia/Phi-4-reasoning-plus-FP8}

phi-4-reasoning-plus-nvfp4:
  gb10: {<<: *listed, model: nvidia/Phi-4-reasoning-plus-FP4}

phi-4-multimodal-fp8:
  gb10: &phi-multimodal
    <<: *spark
    model: nvidia/Phi-4-multimodal-instruct-FP8
    note: For text. Images and audio need the model's LoRA adapters, which this does not load.

phi-4-multimodal-nvfp4:
  gb10: {<<: *phi-multimodal, model: nvidia/Phi-4-multimodal-instruct-FP4}

qwen3-8b-nvfp4:
  gb10: &qwen
    <<: *spark
    model: nvidia/Qwen3-8B-FP4
    note: The options are those of the source's Llama example, with Qwen's parsers added.
    serve: {<<: *spark-serve, reasoningParser: qwen3, toolParser: qwen3}

qwen3-14b-fp8:
  gb10: {<<: *qwen, model: nvidia/Qwen3-14B-FP8}

qwen3-14b-nvfp4:
  gb10: {<<: *qwen, model: nvidia/Qwen3-14B-FP4}

qwen3-32b-nvfp4:
  gb10: {<<: *qwen, model: nvidia/Qwen3-32B-FP4}

qwen3-30b-a3b-nvfp4:
  gb10: {<<: *qwen, model: nvidia/Qwen3-30B-A3B-FP4}

qwen3-235b-a22b-nvfp4:
  gb10:
    <<: *spark
    note: >-
      Adds Qwen's parsers. The source's 32,768 tokens in a batch are lowered, because start-up runs
      a batch of that size and users report hangs there; chunked prefill keeps long prompts working.
    image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc5
    model: nvidia/Qwen3-235B-A22B-FP4
    serve:
      tensorParallel: 2
      maxBatchSize: 4
      maxNumTokens: 8192
      reasoningParser: qwen3
      toolParser: qwen3
    options:
      enable_chunked_prefill: true
      cuda_graph_config: {enable_padding: true}
      kv_cache_config: {free_gpu_memory_fraction: 0.9}

nemotron-3-nano-omni-bf16:
  gb10: &omni
    <<: *spark
    model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
    serve: {maxBatchSize: 1, trustRemoteCode: true, reasoningParser: nano-v3, toolParser: qwen3_coder}
    options:
      cuda_graph_config: {enable_padding: true, max_batch_size: 1}
      moe_config: {backend: CUTLASS}
      kv_cache_config:
        enable_block_reuse: false
        free_gpu_memory_fraction: 0.8
        mamba_ssm_cache_dtype: float32
    env: {PYTORCH_ALLOC_CONF: "expandable_segments:True"}

nemotron-3-nano-omni-fp8:
  gb10: &omni-quantised
    <<: *omni
    model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-FP8
    note: The source lists this model as supported; the options are those of its BF16 example.

nemotron-3-nano-omni-nvfp4:
  gb10: {<<: *omni-quantised, model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-NVFP4}

nemotron-3-super-120b-nvfp4:
  gb10:
    source: https://github.com/NVIDIA/dgx-spark-playbooks/blob/0db7c14/nvidia/nemotron/README.md
    image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc9
    model: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4
    serve:
      maxBatchSize: 8
      maxNumTokens: 8192
      maxSeqLen: 1048576
      trustRemoteCode: true
      reasoningParser: nano-v3
      toolParser: qwen3_coder
    options:
      enable_chunked_prefill: true
      cuda_graph_config: {enable_padding: true, max_batch_size: 8}
      moe_config: {backend: CUTLASS}
      speculative_config: {decoding_type: MTP, num_nextn_predict_layers: 3, allow_advanced_sampling: true}
      kv_cache_config:
        dtype: fp8
        enable_block_reuse: false
        free_gpu_memory_fraction: 0.9
        mamba_ssm_cache_dtype: float16
        mamba_ssm_stochastic_rounding: true
        mamba_ssm_philox_rounds: 5
    env: {TLLM_ALLOW_LONG_MAX_MODEL_LEN: "1"}

gpt-oss-120b-eagle3:
  gb10: &eagle
    source: https://github.com/NVIDIA/dgx-spark-playbooks/blob/0db7c14/nvidia/speculative-decoding/README.md
    image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12
    model: openai/gpt-oss-120b
    speculative: {model: nvidia/gpt-oss-120b-Eagle3-long-context, draftLength: 5}
    serve: {maxBatchSize: 1}
    options:
      enable_autotuner: false
      cuda_graph_config: {max_batch_size: 1}
      kv_cache_config: {free_gpu_memory_fraction: 0.9, enable_block_reuse: false}

qwen3-235b-a22b-nvfp4-eagle3:
  gb10:
    <<: *eagle
    note: Adds Qwen's parsers. As in the source, prompts are limited to 1,024 tokens.
    model: nvidia/Qwen3-235B-A22B-FP4
    speculative: {model: nvidia/Qwen3-235B-A22B-Eagle3, draftLength: 3}
    serve: {tensorParallel: 2, maxNumTokens: 1024, reasoningParser: qwen3, toolParser: qwen3}

llama-3.3-70b-nvfp4-draft:
  gb10:
    source: https://github.com/NVIDIA/dgx-spark-playbooks/blob/0db7c14/nvidia/speculative-decoding/README.md
    note: The source writes DraftTarget; TensorRT-LLM's code from the time of this image wants Draft_Target.
    image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12
    model: nvidia/Llama-3.3-70B-Instruct-FP4
    serve: {maxBatchSize: 1, kvCacheFraction: 0.9}
    options:
      disable_overlap_scheduler: true
      kv_cache_config: {enable_block_reuse: false}
      speculative_config:
        decoding_type: Draft_Target
        max_draft_len: 4
        speculative_model: nvidia/Llama-3.1-8B-Instruct-FP4

# Both GPUs. The H100 entries, here and below, follow TensorRT-LLM's guides as of 1.3.0rc3. Those
# name no image, and tune for throughput on short prompts, so their batch limits are left out.

qwen3-8b-fp8:
  gb10: {<<: *qwen, model: nvidia/Qwen3-8B-FP8}
  h100:
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/quick-start-guide.md
    note: Adds Qwen's parsers.
    image: &stable nvcr.io/nvidia/tensorrt-llm/release:1.2.1
    model: nvidia/Qwen3-8B-FP8
    serve: &qwen-parsers {reasoningParser: qwen3, toolParser: qwen3}

gpt-oss-120b:
  gb10: {<<: *listed, model: openai/gpt-oss-120b}
  h100:
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/deployment-guide/deployment-guide-for-gpt-oss-on-trtllm.md
    note: >-
      The source's throughput layout. Its TRTLLM MoE backend is for B200; this image chooses one
      for Hopper by itself.
    image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13
    model: openai/gpt-oss-120b
    serve: {tensorParallel: 2, expertParallel: 2, maxNumTokens: 16384, trustRemoteCode: true}
    options: {enable_attention_dp: true, cuda_graph_config: &padded {enable_padding: true}}

# H100.

tinyllama-1.1b:
  h100:
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/quick-start-guide.md
    image: *stable
    model: TinyLlama/TinyLlama-1.1B-Chat-v1.0

llama-3.3-70b-fp8:
  h100: &llama
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/deployment-guide/deployment-guide-for-llama3.3-70b-on-trtllm.md
    note: Two GPUs where the source has one, because one H100 leaves almost no room for the KV cache.
    image: *stable
    model: nvidia/Llama-3.3-70B-Instruct-FP8
    serve: {tensorParallel: 2, trustRemoteCode: true}
    options: {cuda_graph_config: *padded, kv_cache_config: {dtype: fp8}}

llama-4-scout-fp8:
  h100:
    <<: *llama
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/deployment-guide/deployment-guide-for-llama4-scout-on-trtllm.md
    note: Two GPUs where the source has one, because the weights exceed one H100.
    model: nvidia/Llama-4-Scout-17B-16E-Instruct-FP8

qwen3-30b-a3b:
  h100: &qwen-moe
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/deployment-guide/deployment-guide-for-qwen3-on-trtllm.md
    note: Adds Qwen's parsers, and leaves out attention data parallelism, which one GPU cannot use.
    image: *stable
    model: Qwen/Qwen3-30B-A3B
    serve: {<<: *qwen-parsers, kvCacheFraction: 0.8}
    options: {cuda_graph_config: *padded}

qwen3-235b-a22b-fp8:
  h100:
    <<: *qwen-moe
    note: The options of the source's 30B example, with Qwen's parsers, on the GPUs that the weights need.
    model: Qwen/Qwen3-235B-A22B-FP8
    serve: {<<: *qwen-parsers, kvCacheFraction: 0.8, tensorParallel: 4, expertParallel: 4}
    options: {cuda_graph_config: *padded, enable_attention_dp: true}

qwen3-next-80b-a3b-thinking:
  h100:
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/deployment-guide/deployment-guide-for-qwen3-next-on-trtllm.md
    note: Adds a reasoning parser, and leaves out the source's TRTLLM MoE backend, which is for B200.
    image: *stable
    model: Qwen/Qwen3-Next-80B-A3B-Thinking
    serve:
      tensorParallel: 4
      expertParallel: 4
      maxBatchSize: 16 # each request holds recurrent state, which is allocated up front
      trustRemoteCode: true
      reasoningParser: deepseek-r1
    options: {cuda_graph_config: *padded, kv_cache_config: {enable_block_reuse: false}}

deepseek-r1-0528:
  h100:
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/deployment-guide/deployment-guide-for-deepseek-r1-on-trtllm.md
    note: Adds a reasoning parser. Sixteen GPUs where the source has eight, because the weights exceed eight H100s.
    image: *stable
    model: deepseek-ai/DeepSeek-R1-0528
    serve:
      tensorParallel: 16
      expertParallel: 16
      kvCacheFraction: 0.8
      trustRemoteCode: true
      reasoningParser: deepseek-r1
    options:
      enable_attention_dp: true
      cuda_graph_config: {enable_padding: true, max_batch_size: 128}
      kv_cache_config: {dtype: fp8}
      speculative_config: {decoding_type: MTP, num_nextn_predict_layers: 1}

# For coding agents: parsers, a long context, chunked prefill, and block reuse where the model has it.
# The context is our choice, within what the model and the memory allow. `firstImage` is the oldest
# version for which we have evidence. After 1.3.0rc13 that is the date on which upstream merged what
# the recipe needs, and an older image may do.

qwen3-coder-30b:
  h100: &coder
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/deployment-guide/deployment-guide-for-qwen3-on-trtllm.md
    note: The options of the source's Qwen3-30B-A3B, which has the same architecture.
    firstImage: 1.2.1
    image: *stable
    model: Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8
    contextLength: 131072
    serve: {kvCacheFraction: 0.8, toolParser: qwen3_coder}
    options: &reusing
      enable_chunked_prefill: true
      cuda_graph_config: *padded
      kv_cache_config: {enable_block_reuse: true}
  gb10:
    <<: *spark
    note: >-
      The options of the source's Llama example; it lists a model of this architecture. In BF16,
      since the maker's FP8 has block scales, which a Spark's kernels lack.
    firstImage: 1.3.0rc13
    model: Qwen/Qwen3-Coder-30B-A3B-Instruct
    contextLength: 131072
    serve: {maxBatchSize: 64, kvCacheFraction: 0.9, toolParser: qwen3_coder}
    options: {<<: *reusing, disable_overlap_scheduler: true}

qwen3-30b-a3b-instruct-2507:
  h100:
    <<: *coder
    model: Qwen/Qwen3-30B-A3B-Instruct-2507-FP8
    serve: {kvCacheFraction: 0.8, toolParser: qwen3}

qwen3-coder-next:
  h100: &next
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/examples/configs/curated/qwen3-next.yaml
    note: >-
      The options for Qwen3-Next, which has the same architecture, on the GPUs that the weights need,
      and without the TRTLLM MoE backend, which is for B200.
    firstImage: 1.3.0rc26
    image: &recent nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc28
    model: Qwen/Qwen3-Coder-Next-FP8
    contextLength: 131072
    serve: &next-serve
      tensorParallel: 2
      expertParallel: 2
      maxBatchSize: 16
      maxNumTokens: 4096
      toolParser: qwen3_coder
    options: &chunked {enable_chunked_prefill: true, cuda_graph_config: *padded}
  gb10:
    <<: *next
    note: >-
      As for two H100s, in BF16, and with the KV cache that leaves a Spark memory of its own. NVIDIA
      has published no settings for this model on Sparks.
    model: Qwen/Qwen3-Coder-Next
    serve: {<<: *next-serve, kvCacheFraction: 0.6}

qwen3.5-9b:
  h100: &qwen35
    source: &tested https://github.com/NVIDIA/TensorRT-LLM/blob/main/tests/integration/defs/perf/pytorch_model_config.py
    note: >-
      As NVIDIA's performance tests run it, with the batch size of its Qwen3-Next guide. The parsers
      follow the chat template, which writes tool calls as Qwen3-Coder does and can turn thinking off.
    firstImage: 1.3.0rc26
    image: *recent
    model: Qwen/Qwen3.5-9B
    contextLength: 131072
    serve: &qwen35-serve {maxBatchSize: 16, reasoningParser: nano-v3, toolParser: qwen3_coder}
    options: *chunked

qwen3.5-27b:
  h100: {<<: *qwen35, model: Qwen/Qwen3.5-27B}

qwen3.5-35b-a3b-fp8:
  h100: {<<: *qwen35, model: Qwen/Qwen3.5-35B-A3B-FP8}

qwen3.6-35b-a3b-nvfp4:
  gb10:
    <<: *qwen35
    note: >-
      As NVIDIA's performance tests run it, without their TRTLLM MoE backend, which is for B200. The
      parsers and the batch size are those of qwen3.5-9b.
    model: nvidia/Qwen3.6-35B-A3B-NVFP4
    serve: {<<: *qwen35-serve, kvCacheFraction: 0.6, trustRemoteCode: true}
    options: {<<: *chunked, kv_cache_config: {enable_block_reuse: false}}

gemma-4-26b-a4b-nvfp4:
  gb10: &gemma
    source: *tested
    note: >-
      As NVIDIA's performance tests run it, with the batch size of its Gemma example. The engine has
      no block reuse for Gemma 4, and is not known to run it on an H100.
    firstImage: 1.3.0rc26
    image: *recent
    model: nvidia/Gemma-4-26B-A4B-NVFP4
    contextLength: 131072
    serve: {maxBatchSize: 16, kvCacheFraction: 0.6, reasoningParser: gemma4, toolParser: gemma4}
    options:
      <<: *chunked
      attn_backend: FLASHINFER
      kv_cache_config: {dtype: fp8, enable_block_reuse: false, enable_partial_reuse: false}

gemma-4-31b-nvfp4:
  gb10: {<<: *gemma, model: nvidia/Gemma-4-31B-IT-NVFP4}

nemotron-3-nano-30b-fp8:
  h100: &nano
    source: &accuracy https://github.com/NVIDIA/TensorRT-LLM/blob/main/tests/integration/defs/accuracy/test_llm_api_pytorch.py
    note: As the accuracy test of 1.3.0rc3 runs it, with the parsers of NVIDIA's example.
    firstImage: 1.3.0rc3
    image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13
    model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8
    contextLength: 131072
    serve: &nano-serve
      maxBatchSize: 32
      trustRemoteCode: true
      reasoningParser: nano-v3
      toolParser: qwen3_coder
    options:
      enable_chunked_prefill: true
      kv_cache_config: {enable_block_reuse: false, mamba_ssm_cache_dtype: float32}
  gb10: {<<: *nano, serve: {<<: *nano-serve, kvCacheFraction: 0.8}}

glm-4.5-air:
  h100:
    source: *accuracy
    note: >-
      As the accuracy test of 1.3.0rc3 runs it, on four GPUs where that has two, because the weights
      exceed two H100s, and with the engine's default tokens in a batch.
    firstImage: 1.3.0rc26
    image: *recent
    model: zai-org/GLM-4.5-Air
    contextLength: 131072
    serve:
      tensorParallel: 4
      expertParallel: 4
      maxBatchSize: 4
      kvCacheFraction: 0.7
      reasoningParser: qwen3
      toolParser: glm4
    options: {<<: *reusing, moe_config: {backend: CUTLASS}}

minimax-m2.5-nvfp4:
  gb10:
    source: *accuracy
    note: >-
      As the accuracy test of 1.3.0rc3 runs MiniMax-M2, in NVFP4 on two GPUs where that has FP8 on four,
      with the batch size of NVIDIA's playbook for a pair. NVIDIA has since stopped testing this model.
    firstImage: 1.3.0rc26
    image: *recent
    model: nvidia/MiniMax-M2.5-NVFP4
    contextLength: 131072
    serve:
      tensorParallel: 2
      expertParallel: 2
      maxBatchSize: 4
      kvCacheFraction: 0.6
      trustRemoteCode: true
      reasoningParser: minimax_m2
      toolParser: minimax_m2
    options: {<<: *reusing, moe_config: {backend: CUTLASS}}

# Embeddings.

qwen3-embedding-0.6b:
  h100: &embedding
    source: https://github.com/NVIDIA/TensorRT-LLM/blob/main/docs/source/features/embeddings.md
    firstImage: 1.3.0rc22
    image: *recent
    model: Qwen/Qwen3-Embedding-0.6B
    task: embed
    serve: {maxBatchSize: 32}
  gb10: *embedding
