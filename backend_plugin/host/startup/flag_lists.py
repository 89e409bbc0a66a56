"""What each of vLLM's engine arguments does here, for every supported release.

A flag that is in no list is refused when it is set, so a new or renamed flag is never ignored. A
test fails until each of vLLM's flags is in a list.
"""

# These work: vLLM's front end, scheduler or loader acts on them, or our worker does. Some of their
# values are refused in refusals.py.
WORKING_FLAGS = frozenset({
    "_api_process_count", "_api_process_rank", "additional_config", "aggregate_engine_logging",
    "allow_deprecated_quantization", "allowed_local_media_path", "allowed_media_domains",
    "block_size", "cache_aware_admission_threshold", "cache_aware_admission_window",
    "code_revision", "collect_detailed_traces", "config_format", "convert",
    "cpu_distributed_timeout_seconds", "custom_histogram_buckets", "data_parallel_address",
    "data_parallel_backend", "data_parallel_coordinator_startup_timeout_seconds",
    "data_parallel_external_lb", "data_parallel_hybrid_lb", "data_parallel_multi_port_external_lb",
    "data_parallel_rank", "data_parallel_rpc_port", "data_parallel_size",
    "data_parallel_size_local", "data_parallel_start_rank", "default_mm_loras", "device_ids",
    "disable_cascade_attn", "disable_chunked_mm_input", "disable_custom_all_reduce",
    "disable_hybrid_kv_cache_manager", "disable_log_stats", "disable_sliding_window",
    "distributed_executor_backend", "distributed_timeout_seconds", "download_dir", "dtype",
    "enable_chunked_prefill", "enable_log_requests", "enable_logging_iteration_details",
    "enable_lora", "enable_lora_embedding_modules", "enable_mamba_shared_prefix_checkpoint",
    "enable_mfu_metrics", "enable_mm_processor_stats", "enable_prefix_caching",
    "enable_prompt_embeds", "enable_shm_tensor_arena", "enable_tower_connector_lora",
    "encoder_cache_size", "enforce_eager", "fail_on_environ_validation", "fully_sharded_loras",
    "generation_config", "gpu_memory_utilization", "hf_config_path", "hf_overrides", "hf_token",
    "ignore_patterns", "interleave_mm_strings", "io_processor_plugin", "kv_cache_dtype",
    "kv_cache_memory_bytes", "kv_cache_metrics", "kv_cache_metrics_sample", "kv_events_config",
    "kv_transfer_config", "language_model_only", "limit_mm_per_prompt", "load_format",
    "log_config_file", "log_level", "logging_config", "logits_processors", "logprobs_mode",
    "long_prefill_token_threshold", "long_prefill_token_threshold_adaptive", "lora_dtype",
    "lora_target_modules", "mamba_block_size", "mamba_cache_dtype", "mamba_cache_mode",
    "mamba_ssm_cache_dtype", "masked_token_ids", "master_addr", "master_port",
    "max_async_kv_loads_per_step", "max_cpu_loras", "max_logprobs", "max_lora_cls_labels",
    "max_lora_rank", "max_loras", "max_model_len", "max_num_active_seqs", "max_num_batched_tokens",
    "max_num_inflight_kv_loads", "max_num_queued_reqs", "max_num_queued_tokens",
    "max_num_scheduled_tokens", "max_num_seqs", "media_io_kwargs", "mm_device_do_normalize",
    "mm_encoder_tp_mode", "mm_hasher_algorithm", "mm_processor_cache_gb", "mm_processor_cache_type",
    "mm_processor_device", "mm_processor_kwargs", "mm_shm_cache_buffer_name",
    "mm_shm_cache_max_object_size_mb", "mm_tensor_ipc", "model", "model_class_overrides",
    "model_impl", "model_loader_extra_config", "model_weights", "nnodes", "node_rank",
    "num_gpu_blocks_override", "numa_bind", "numa_bind_cpus", "numa_bind_nodes",
    "otlp_traces_endpoint", "override_generation_config", "per_request_spec_decode_metrics",
    "performance_mode", "pipeline_parallel_size", "pooler_config", "pp_microbatch_min_tokens",
    "prefill_schedule_interval", "prefix_cache_retention_interval", "prefix_caching_hash_algo",
    "prefix_match_unit", "profiler_config", "pt_load_map_location", "quantization",
    "reasoning_config", "reasoning_parser", "reasoning_parser_plugin", "renderer_num_workers",
    "revision", "runner", "safetensors_load_strategy", "safetensors_prefetch_block_size",
    "safetensors_prefetch_num_threads", "scheduler_cls", "scheduler_reserve_full_isl",
    "scheduling_policy", "seed", "served_model_name", "show_hidden_metrics_for_version",
    "shuffle_safetensors_files", "shutdown_timeout", "skip_mm_profiling", "skip_tokenizer_init",
    "spec_method", "spec_model", "spec_tokens", "speculative_config", "stream_interval",
    "structured_outputs_config", "tensor_parallel_size", "tokenizer", "tokenizer_mode",
    "tokenizer_revision", "tokens_only", "trust_remote_code", "use_tqdm_on_load", "watchdog_config",
    "watermark", "worker_cls", "worker_extension_cls",
})  # fmt: skip

# These are in the two lists below, but work on a device that has the capability of that name.
FLAGS_BY_CAPABILITY = {
    "async_scheduling": "asynchronous",
    "async_scheduling_depth": "asynchronous",
    "enable_expert_parallel": "expert_parallel",
}

# These tune something that this backend does not have, and change no answer. Each draws a warning.
IDLE_FLAGS = frozenset({
    "all2all_backend", "async_scheduling", "async_scheduling_depth", "cp_kv_cache_interleave_size",
    "cpu_offload_params", "cudagraph_capture_sizes", "dbo_decode_token_threshold",
    "dbo_prefill_token_threshold", "dbo_schedule", "dcp_comm_backend",
    "dcp_kv_cache_interleave_size", "dcp_q_replicate", "diffusion_config",
    "disable_nccl_for_dp_synchronization", "dp_sync_interval", "ec_events_config",
    "ec_manager_config", "elastic_ep_max_dp_size", "enable_ep_weight_filter",
    "enable_flashinfer_autotune", "enable_hc_sp", "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras", "enable_nccl_comm_suspend", "engram_config", "eplb_config",
    "expert_placement_strategy", "fault_tolerance_config", "ir_op_priority", "jit_monitor_mode",
    "jit_monitor_verbose", "kv_offloading_backend", "lora_split_k_reduction",
    "max_cudagraph_capture_size", "max_expert_lora_rank", "max_parallel_loading_workers",
    "mm_encoder_attn_backend", "mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path",
    "mm_encoder_fp8_scale_save_margin", "mm_encoder_fp8_scale_save_path", "mm_ipc_gpu_memory_gb",
    "offload_backend", "offload_num_in_group", "offload_params", "offload_prefetch_step",
    "optimization_level", "replayssm_buffer_len", "sleep_mode_backend",
    "sleep_mode_offload_cudagraph", "sleep_preserve_parameter_names", "specialize_active_lora",
    "swa_bounded_replay", "video_pruning_method",
})  # fmt: skip

# These ask for something that this backend does not do.
REFUSED_FLAGS = frozenset({
    "attention_backend", "attention_config", "aux_output_config", "checkpoint_prepare_on_startup",
    "compilation_config", "cpu_offload_gb", "cudagraph_metrics", "decode_context_parallel_size",
    "ec_transfer_config", "enable_batch_sharded_sampling", "enable_cumem_allocator", "enable_dbo",
    "enable_elastic_ep", "enable_eplb", "enable_expert_parallel", "enable_extensible_kv_cache",
    "enable_fault_tolerance", "enable_layerwise_nvtx_tracing",
    "enable_mamba_cache_stochastic_rounding", "enable_mm_embeds", "enable_return_routed_experts",
    "enable_sleep_mode", "enable_trace_replay", "gdn_prefill_backend", "kda_decode_backend",
    "kda_prefill_backend", "kernel_config", "kv_cache_dtype_skip_layers", "kv_offloading_size",
    "kv_sharing_fast_prefill", "linear_backend", "mamba_backend", "mamba_cache_philox_rounds",
    "mamba_config", "mamba_prefill_backend", "mamba_ssu_algorithm", "mm_encoder_only",
    "moe_backend", "monokernel", "offload_group_size", "prefill_context_parallel_size",
    "quantization_config", "ray_workers_use_nsight", "return_sampling_mask",
    "sparse_indexer_topk_backend", "ubatch_size", "use_fp64_gumbel", "use_replayssm",
    "video_pruning_rate", "watermark_config", "weight_transfer_config",
})  # fmt: skip
