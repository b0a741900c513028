"""The names that trtllm-serve accepts. Only those of 1.2.1 come from the image itself."""

from ..node.protocol import support, versions

EXACT = "1.2.1"
UNCONFIRMED = ("speculative_model_dir", "Eagle3")
BLOCKS = ("kv_cache_config", "cuda_graph_config", "moe_config", "speculative_config")
DRAFT_KEYS = ("speculative_model", "speculative_model_dir")
DASHED_FLAGS = (
    "generation_config",
    "grpc_protocol",
    "input_processor_workers",
    "media_load_workers",
    "no_telemetry",
)
FIRST_MESSAGES_API = "1.3.0rc26"
FIRST_EMBEDDINGS = "1.3.0rc22"
# All that `trtllm-serve embeddings` takes, but for those that the deployment sets.
EMBEDDING_FLAGS = frozenset(
    """
    log_level max_batch_size max_num_tokens max_queue_delay max_queue_size
    metadata_server_config_file no_telemetry trust_remote_code
    """.split()  # noqa: SIM905
)
SWITCHES = (
    "enable_attention_dp",
    "enable_chunked_prefill",
    "fail_fast_on_attention_window_too_large",
)

# Eagle, NGram and MTP list the keys that each decoding type adds to speculative_config.
_IN_1_2 = {
    "flags": """
        backend chat_template cluster_size config context_parallel_size cp_size custom_module_dirs
        custom_tokenizer disagg_cluster_uri enable_chunked_prefill ep_size extra_llm_api_options
        fail_fast_on_attention_window_too_large free_gpu_memory_fraction gpus_per_node host
        kv_cache_free_gpu_memory_fraction log_level max_batch_size max_beam_width max_num_tokens
        max_seq_len media_io_kwargs metadata_server_config_file moe_cluster_parallel_size
        moe_expert_parallel_size num_postprocess_workers otlp_traces_endpoint pipeline_parallel_size
        port pp_size reasoning_parser revision server_role tensor_parallel_size tokenizer
        tool_parser tp_size trust_remote_code
    """,
    "options": """
        allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio
        batch_wait_timeout_iters batch_wait_timeout_ms batched_logits_processor
        cache_transceiver_config checkpoint_format checkpoint_loader context_parallel_size cp_config
        cuda_graph_config custom_tokenizer decoding_config disable_flashinfer_sampling
        disable_overlap_scheduler dtype enable_attention_dp enable_autotuner enable_chunked_prefill
        enable_iter_perf_stats enable_iter_req_stats enable_layerwise_nvtx_marker
        enable_lm_head_tp_in_adp enable_lora enable_min_latency enable_sleep env_overrides
        fail_fast_on_attention_window_too_large force_dynamic_quantization
        garbage_collection_gen0_threshold gather_generation_logits gpus_per_node
        guided_decoding_backend iter_stats_max_iterations kv_cache_config kv_connector_config
        load_format lora_config max_batch_size max_beam_width max_input_len max_num_tokens
        max_seq_len max_stats_len mm_encoder_only model moe_cluster_parallel_size moe_config
        moe_expert_parallel_size moe_tensor_parallel_size num_postprocess_workers nvfp4_gemm_config
        orchestrator_type otlp_traces_endpoint peft_cache_config perf_metrics_max_requests
        pipeline_parallel_size postprocess_tokenizer_dir pp_partition print_iter_log
        ray_placement_config ray_worker_extension_cls reasoning_parser request_stats_max_iterations
        return_perf_metrics revision sampler_force_async_worker sampler_type scheduler_config
        skip_tokenizer_init sparse_attention_config speculative_config stream_interval
        tensor_parallel_size tokenizer tokenizer_mode tokenizer_revision torch_compile_config
        trust_remote_code
    """,
    "kv_cache_config": """
        attention_dp_events_gather_period_ms copy_on_partial_reuse cross_kv_cache_fraction dtype
        enable_block_reuse enable_partial_reuse event_buffer_max_size free_gpu_memory_fraction
        host_cache_size mamba_ssm_cache_dtype max_attention_window max_gpu_total_bytes max_tokens
        onboard_blocks secondary_offload_min_priority sink_token_length tokens_per_block use_uvm
    """,
    "cuda_graph_config": "batch_sizes enable_padding max_batch_size",
    "moe_config": """
        backend disable_finalize_fusion load_balancer max_num_tokens use_low_precision_moe_combine
    """,
    "speculative_config": """
        acceptance_length_threshold acceptance_window allow_advanced_sampling decoding_type
        draft_len_schedule load_format max_concurrency max_draft_len max_total_draft_tokens
        speculative_model
    """,
    "Eagle": """
        dynamic_tree_max_topK eagle3_layers_to_capture eagle3_model_arch eagle3_one_model
        eagle_choices greedy_sampling max_non_leaves_per_layer num_eagle_layers posterior_threshold
        use_dynamic_tree
    """,
    "NGram": "is_keep_all is_public_pool is_use_oldest max_matching_ngram_size",
    "MTP": """
        begin_thinking_phase_token end_thinking_phase_token mtp_eagle_one_model
        num_nextn_predict_layers num_nextn_predict_layers_from_model_config relaxed_delta
        relaxed_topk use_mtp_vanilla use_relaxed_acceptance_for_thinking
    """,
    "decoding_types": "AUTO DraftTarget Eagle MTP NGram",
    "backends": "_autodeploy pytorch tensorrt",
    "reasoning_parsers": "deepseek-r1 nano-v3 qwen3",
    "tool_parsers": "deepseek_v3 deepseek_v31 deepseek_v32 kimi_k2 qwen3 qwen3_coder",
}

# Read from sources of about the time of 1.3.0rc12.
_ADDED_IN_1_3 = {
    "flags": """
        enable_attention_dp extra_visual_gen_options grpc hf_revision kv_cache_dtype
        served_model_name video_pruning_rate
    """,
    "options": """
        dwdp_config enable_energy_metrics hf_revision layer_wise_benchmarks_config model_kwargs
        ray_worker_nsight_options sleep_config use_cute_dsl_blockscaling_bmm
        use_cute_dsl_blockscaling_mm video_pruning_rate
    """,
    "kv_cache_config": """
        mamba_ssm_philox_rounds mamba_ssm_stochastic_rounding max_util_for_resume
        use_kv_cache_manager_v2
    """,
    "speculative_config": "speculative_model_dir",
    "MTP": "sa_config",
    "decoding_types": "Draft_Target Eagle3 PARD SA",
}
# Read from the main branch. Which image first had each is not known; support.LATER has them.
_ADDED_LATER = {
    "flags": """
        allow_request_chat_template input_processor_workers max_queue_delay max_queue_size
        media_load_workers no_telemetry
    """,
    "kv_cache_config": "avg_seq_len block_reuse_policy disk_cache_size mamba_state_cache_interval",
    "decoding_types": "DFlash",
    "reasoning_parsers": """
        deepseek_v4 gemma4 kimi_k2 kimi_k25 minimax_m2 minimax_m3 nemotron-v3 qwen3_5
    """,
    "tool_parsers": "deepseek_v4 gemma4 glm4 glm47 minimax_m2 minimax_m3",
}
_GONE_IN_1_3 = {
    "options": "enable_sleep fail_fast_on_attention_window_too_large",
    "decoding_types": "DraftTarget",
}

OLDER = {kind: frozenset(words.split()) for kind, words in _IN_1_2.items()}
NEWER = {
    kind: older.union(_ADDED_IN_1_3.get(kind, "").split()) - {*_GONE_IN_1_3.get(kind, "").split()}
    for kind, older in OLDER.items()
}
LATEST = {kind: newer.union(_ADDED_LATER.get(kind, "").split()) for kind, newer in NEWER.items()}
VALUE_FLAGS = NEWER["flags"] - set(SWITCHES)
OPTION_NAMES = frozenset().union(
    *(OLDER[kind] | NEWER[kind] for kind in ("options", *BLOCKS, "Eagle", "NGram", "MTP"))
)


def names(version: str) -> dict[str, frozenset[str]]:
    """The nearest list there is for a version."""
    if versions.since(version, support.LATER):
        return LATEST
    return OLDER if version.startswith(("0.", "1.0.", "1.1.", "1.2.")) else NEWER
