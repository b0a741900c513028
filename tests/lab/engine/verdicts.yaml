# What each version of trtllm-serve accepts. The stand-in refuses everything else, and
# test_verdicts.py fails if we render or send anything else.
#
# `accepts` has a block for the flags (`serve`), the options file (`options`) and each route, and one
# for each block inside those. In a block, a line gives the kinds of value, where =WORD is that word,
# and then the names that take them. The name * stands for any other. A version starts from the one
# that it is `like`, and `lacks` takes names away.
#
# 1.3.0rc3 was also run on each whole command line, options file and request, less the names that
# only later versions have. It refused none.
#
# To add a name, find it in that version's source, and say where under `source`.
"1.3.0rc3":
  method: ran
  source: The click command and the pydantic classes of a copy of the whole tree
    (nctu6/vllm-tensorrt at 95c8e29), imported on a CPU with torch and the bindings stubbed.
  accepts:
    serve:
      "=_autodeploy =pytorch =tensorrt =trt": --backend
      "=debug =error =info =internal_error =trace =verbose =warning": --log_level
      "=deepseek-r1 =nano-v3 =qwen3": --reasoning_parser
      "=deepseek_v3 =deepseek_v31 =deepseek_v32 =kimi_k2 =qwen3 =qwen3_coder": --tool_parser
      float: --free_gpu_memory_fraction --kv_cache_free_gpu_memory_fraction
      int: --cluster_size --context_parallel_size --cp_size --ep_size --gpus_per_node
        --max_batch_size --max_beam_width --max_num_tokens --max_seq_len --moe_cluster_parallel_size
        --moe_expert_parallel_size --num_postprocess_workers --pipeline_parallel_size --port
        --pp_size --tensor_parallel_size --tp_size
      str: --chat_template --config --custom_module_dirs --custom_tokenizer --disagg_cluster_uri
        --extra_llm_api_options --host --media_io_kwargs --metadata_server_config_file
        --otlp_traces_endpoint --revision --server_role --tokenizer
      switch: --enable_chunked_prefill --fail_fast_on_attention_window_too_large --grpc
        --trust_remote_code
    options:
      "=AUTO =NCCL =UB =MINLATENCY =ONESHOT =TWOSHOT =LOWPRECISION =MNNVL =NCCL_SYMMETRIC null":
        allreduce_strategy
      "=auto =slow": tokenizer_mode
      "=rpc =ray null": orchestrator_type
      "=xgrammar =llguidance null": guided_decoding_backend
      any: batched_logits_processor checkpoint_loader decoding_config mpi_session tokenizer
      bool: disable_flashinfer_sampling disable_overlap_scheduler enable_attention_dp
        enable_autotuner enable_chunked_prefill enable_iter_perf_stats enable_iter_req_stats
        enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_lora enable_min_latency
        enable_sleep fail_fast_on_attention_window_too_large force_dynamic_quantization
        gather_generation_logits mm_encoder_only print_iter_log return_perf_metrics
        sampler_force_async_worker skip_tokenizer_init trust_remote_code
      dict: kv_cache_config layer_wise_benchmarks_config moe_config nvfp4_gemm_config
        scheduler_config
      dict null: attention_dp_config cache_transceiver_config cp_config cuda_graph_config
        env_overrides kv_connector_config lora_config model_kwargs peft_cache_config
        ray_placement_config sparse_attention_config speculative_config torch_compile_config
      float: batch_wait_max_tokens_ratio batch_wait_timeout_ms
      int: batch_wait_timeout_iters context_parallel_size garbage_collection_gen0_threshold
        max_stats_len num_postprocess_workers perf_metrics_max_requests pipeline_parallel_size
        stream_interval tensor_parallel_size
      int null: gpus_per_node iter_stats_max_iterations max_batch_size max_beam_width max_input_len
        max_num_tokens max_seq_len moe_cluster_parallel_size moe_expert_parallel_size
        moe_tensor_parallel_size request_stats_max_iterations
      list null: pp_partition
      str: attn_backend dtype model
      "str =AUTO =DUMMY =VISION_ONLY": load_format
      "str =TRTLLMSampler =TorchSampler =auto": sampler_type
      str null: backend checkpoint_format custom_tokenizer otlp_traces_endpoint
        postprocess_tokenizer_dir ray_worker_extension_cls reasoning_parser revision
        tokenizer_revision
    options.kv_cache_config:
      "=auto =float16 =bfloat16 =float32": mamba_ssm_cache_dtype
      bool: copy_on_partial_reuse enable_block_reuse enable_partial_reuse onboard_blocks
        use_kv_cache_manager_v2 use_uvm
      float: max_util_for_resume
      float null: cross_kv_cache_fraction free_gpu_memory_fraction
      int: attention_dp_events_gather_period_ms event_buffer_max_size max_gpu_total_bytes
        tokens_per_block
      int null: host_cache_size max_tokens secondary_offload_min_priority sink_token_length
      list null: max_attention_window
      str: dtype
    options.scheduler_config:
      "=FIRST_COME_FIRST_SERVED =EQUAL_PROGRESS null": context_chunking_policy
      "=MAX_UTILIZATION =GUARANTEED_NO_EVICT =STATIC_BATCH": capacity_scheduler_policy
      dict null: dynamic_batch_config
    options.scheduler_config.dynamic_batch_config:
      bool: enable_batch_size_tuning enable_max_num_tokens_tuning
      int: dynamic_batch_moving_average_window
    options.cache_transceiver_config:
      "=DEFAULT =UCX =NIXL =MOONCAKE =MPI null": backend
      int null: kv_transfer_sender_future_timeout_ms kv_transfer_timeout_ms max_tokens_in_buffer
    options.cuda_graph_config:
      bool: enable_padding
      int: max_batch_size
      list null: batch_sizes
    options.attention_dp_config:
      bool: enable_balance
      int: batching_wait_iters timeout_iters
    options.moe_config:
      "=AUTO =CUTLASS =CUTEDSL =WIDEEP =TRTLLM =DEEPGEMM =VANILLA =TRITON": backend
      any: load_balancer
      bool: disable_finalize_fusion use_low_precision_moe_combine
      int null: max_num_tokens
    options.nvfp4_gemm_config:
      list: allowed_backends
    options.torch_compile_config:
      bool: enable_fullgraph enable_inductor enable_piecewise_cuda_graph enable_userbuffers
      int: max_num_streams
      list null: capture_num_tokens
    options.speculative_config:
      "=AUTO =DraftTarget =Eagle =Eagle3 =MTP =NGram": decoding_type
      bool: allow_advanced_sampling
      dict null: draft_len_schedule
      float null: acceptance_length_threshold
      int null: acceptance_window max_concurrency max_draft_len max_total_draft_tokens
      str null: load_format speculative_model speculative_model_dir
    options.speculative_config.Eagle:
      bool null: eagle3_one_model greedy_sampling use_dynamic_tree
      float null: posterior_threshold
      int null: dynamic_tree_max_topK max_non_leaves_per_layer num_eagle_layers
      list null: eagle3_layers_to_capture eagle_choices
      str: eagle3_model_arch
    options.speculative_config.Eagle3:
      bool null: eagle3_one_model greedy_sampling use_dynamic_tree
      float null: posterior_threshold
      int null: dynamic_tree_max_topK max_non_leaves_per_layer num_eagle_layers
      list null: eagle3_layers_to_capture eagle_choices
      str: eagle3_model_arch
    options.speculative_config.MTP:
      bool: mtp_eagle_one_model use_mtp_vanilla use_relaxed_acceptance_for_thinking
      float: relaxed_delta
      int: begin_thinking_phase_token end_thinking_phase_token num_nextn_predict_layers
        num_nextn_predict_layers_from_model_config relaxed_topk
    options.speculative_config.NGram:
      bool: is_keep_all is_public_pool is_use_oldest
      int: max_matching_ngram_size
    chat:
      "=Low =Medium =High =low =medium =high null": reasoning_effort
      "=none =auto dict null": tool_choice
      any: lora_request
      bool: add_generation_prompt add_special_tokens early_stopping echo ignore_eos
        include_stop_str_in_output skip_special_tokens spaces_between_special_tokens use_beam_search
      bool null: logprobs stream
      dict null: chat_template_kwargs disaggregated_params logit_bias response_format stream_options
      float: length_penalty min_p repetition_penalty top_p_min
      float null: frequency_penalty presence_penalty temperature top_p
      int: min_tokens n top_k
      int null: best_of max_completion_tokens max_tokens prompt_ignore_length seed top_logprobs
        truncate_prompt_tokens
      list: messages
      list null: documents prompt_token_ids stop_token_ids tools
      str: model
      str list null: stop
      str null: cache_salt chat_template user
    chat.response_format:
      "=text =json =json_schema =json_object =regex =ebnf =structural_tag": type
      dict null: format json_schema schema
      str null: ebnf regex
    chat.stream_options:
      bool null: continuous_usage_stats include_usage
    chat.tools:
      "=function": type
      dict: function
    chat.tools.function:
      dict null: parameters
      str: name
      str null: description
    chat.tool_choice:
      "=function": type
      dict: function
    chat.tool_choice.function:
      str: name
    completions:
      any: lora_request
      bool: add_special_tokens detokenize early_stopping ignore_eos include_stop_str_in_output
        return_context_logits skip_special_tokens spaces_between_special_tokens use_beam_search
      bool null: echo stream
      dict null: disaggregated_params logit_bias response_format stream_options
      float: length_penalty min_p repetition_penalty top_p_min
      float null: frequency_penalty presence_penalty temperature top_p
      int: min_tokens n top_k
      int null: best_of logprobs max_tokens prompt_ignore_length seed truncate_prompt_tokens
      list null: stop_token_ids
      list str: prompt
      str: model
      str list null: stop
      str null: suffix user
    completions.stream_options:
      bool null: continuous_usage_stats include_usage
    completions.response_format:
      "=text =json =json_schema =json_object =regex =ebnf =structural_tag": type
      dict null: format json_schema schema
      str null: ebnf regex
    responses:
      "=auto =default =flex =scale =priority": service_tier
      "=auto =disabled null": truncation
      "=none =auto =required dict": tool_choice
      bool null: background parallel_tool_calls store stream
      dict null: metadata prompt reasoning text
      float null: temperature top_p
      int null: max_output_tokens max_tool_calls top_logprobs
      list: tools
      list null: include
      str: model request_id
      str list: input
      str null: instructions previous_response_id user
"1.2.1":
  like: 1.3.0rc3
  method: read
  source: Flags and options are from an introspection of the image (willboyden/engine-console).
    Request fields are those of 1.3.0rc3, the nearest version.
  accepts:
    options.speculative_config:
      "=AUTO =DraftTarget =Eagle =MTP =NGram": decoding_type
  lacks:
    serve: --grpc
    options: layer_wise_benchmarks_config model_kwargs
    options.kv_cache_config: max_util_for_resume use_kv_cache_manager_v2
    options.speculative_config: speculative_model_dir
"1.3.0rc9":
  like: 1.3.0rc3
  method: read
  source: NVIDIA's guide to Nemotron 3 Super on a Spark gives these options for this image.
  accepts:
    options.kv_cache_config:
      bool: mamba_ssm_stochastic_rounding
      int: mamba_ssm_philox_rounds
"1.3.0rc12":
  like: 1.3.0rc9
  method: read
  source: Forks of March and April 2026, since no tag could be read. llm_args.py is from
    mihai-chiorean/TensorRT-LLM at 521ace3, and openai_protocol.py from KleinBlueC/TensorRT-LLM at
    0b75b49.
  accepts:
    serve:
      "=auto =fp8 =nvfp4": --kv_cache_dtype
      float: --video_pruning_rate
      str: --extra_visual_gen_options --hf_revision --served_model_name
      switch: --enable_attention_dp
    options:
      bool: enable_energy_metrics use_cute_dsl_blockscaling_bmm use_cute_dsl_blockscaling_mm
      dict null: dwdp_config ray_worker_nsight_options sleep_config
      float null: video_pruning_rate
      str null: hf_revision
    options.speculative_config:
      "=AUTO =Draft_Target =Eagle =Eagle3 =MTP =NGram =PARD =SA": decoding_type
    options.speculative_config.Eagle3:
      dict null: sa_config
    options.speculative_config.MTP:
      dict null: sa_config
  lacks:
    options: enable_sleep fail_fast_on_attention_window_too_large
"1.3.0rc28":
  like: 1.3.0rc12
  method: read
  source: The main branch from about 1.3.0rc22 on, since no tag could be read. Flags are from
    trtllm_serve_cli.yaml at 9e7f85f, options from llm_args_golden_manifest.json at dbeb971,
    anthropic_protocol.py is at 0246a5a, and openai_protocol.py is from AlessioNetti/TensorRT-LLM at
    c2908f5.
  accepts:
    serve:
      "=auto =deepseek-r1 =deepseek_v4 =gemma4 =kimi_k2 =kimi_k25 =laguna =minimax_m2 =minimax_m2_append_think =minimax_m3 =nano-v3 =nemotron-v3 =qwen3 =qwen3_5":
        --reasoning_parser
      "=auto =deepseek_v3 =deepseek_v31 =deepseek_v32 =deepseek_v4 =gemma4 =glm4 =glm47 =kimi_k2 =minimax_m2 =minimax_m3 =poolside_v1 =qwen3 =qwen3_coder":
        --tool_parser
      float: --agent_percentage
      int: --input-processor-workers --media-load-workers
      str: --agent_types --middleware --post_processor_hook --visual_gen_args
      switch: --allow_request_chat_template --enable_visual_gen --no-telemetry --telemetry
    embeddings:
      "=debug =error =info =internal_error =trace =verbose =warning": --log_level
      float: --max_queue_delay
      int: --max_batch_size --max_num_tokens --max_queue_size --port
      str: --config --extra_llm_api_options --hf_revision --host --metadata_server_config_file
        --revision
      switch: --no-telemetry --telemetry --trust_remote_code
    options:
      bool: enable_early_first_token_response enable_resource_governor encode_only
    options.kv_cache_config:
      "=all_reusable =per_request": block_reuse_policy
      bool: enable_kv_pool_rebalance enable_swa_scratch_reuse
      int: iteration_stats_interval mamba_state_cache_interval
      int null: avg_seq_len disk_cache_size
    options.moe_config:
      "=AUTO =CUTLASS =CUTEDSL =WIDEEP =TRTLLM =DEEPGEMM =DENSEGEMM =VANILLA =TRITON =MARLIN": backend
    options.speculative_config:
      "=AUTO =DFlash =Draft_Target =Eagle =Eagle3 =MTP =NGram =PARD =SA": decoding_type
    chat:
      "=none =auto =required dict null": tool_choice
      "=Low =Medium =High =low =medium =high =max =none null": reasoning_effort
      bool null: parallel_tool_calls
      dict null: conversation_params media_io_kwargs mm_processor_kwargs thinking
      float null: priority
      int null: thinking_token_budget
    chat.tools.function:
      bool null: strict
    responses:
      any: "*"
    messages:
      any: "*"
      bool null: stream
      dict null: context_management metadata output_config thinking tool_choice
      float null: temperature top_p
      int: max_tokens
      list: messages
      list null: betas stop_sequences tools
      str: model
      str list null: system
    embed:
      "=base64 =float": encoding_format
      bool: add_special_tokens
      int null: dimensions
      str: model
      str list: input
      str null: user
  lacks:
    serve: --extra_visual_gen_options
    options.kv_cache_config: onboard_blocks
    options.speculative_config.MTP: num_nextn_predict_layers_from_model_config
