"""What vLLM offers and we knowingly leave alone, each with its reason."""

_SCHEDULER_ONLY = "The scheduler or the engine core reads it, and no worker needs to."
_NO_ENCODER = "--ec-transfer-config is refused."
_TOKENS_KEPT = "The runner keeps each request's tokens until it finishes, even when preempted."

# By class and field, for every supported release. Remove an entry once our code reads the field.
IGNORED_SCHEDULER_FIELDS: dict[str, dict[str, str]] = {
    "SchedulerOutput": {
        "aux_output_connector_metadata": "Any aux_output_config setting is refused.",
        "block_table_updates": "Only vLLM's HiSparse connector sets it, for sparse attention.",
        "ec_connector_metadata": _NO_ENCODER,
        "ec_manager_metadata": _NO_ENCODER,
        "encoder_cache_epoch": _NO_ENCODER,
        "encoder_cache_events": _NO_ENCODER,
        "has_pending_kv_transfers": "Every step reports the transfers that have ended.",
        "has_structured_output_requests": "GrammarOutput names those requests.",
        "has_structured_output_spec_decode": "Async scheduling is off with speculation.",
        "has_sync_kv_loads": "Our connector's loads are all asynchronous.",
        "iteration_details": _SCHEDULER_ONLY,
        "kv_connector_block_state": _SCHEDULER_ONLY,
        "num_common_prefix_blocks": "It serves cascade attention, which we do not use.",
        "num_invalid_spec_tokens": _SCHEDULER_ONLY,
        "pending_structured_output_tokens": _SCHEDULER_ONLY,
        "scheduled_encoder_input_stats": _SCHEDULER_ONLY,
        "skip_drafts": "The runner sees for itself which requests can use drafts.",
    },
    "NewRequestData": {
        "replay_start": "Only DeepSeek-V4.1 uses it, whose attention is refused.",
    },
    "CachedRequestData": {
        "all_token_ids": _TOKENS_KEPT,
    },
}

# Our methods that only some supported releases call, by name.
HOOKS_OF_SOME_RELEASES: dict[str, str] = {
    "get_kv_connector_output": "From 0.33, it saves a failed step's KV transfers.",
    "may_load_async": "From 0.34, it lets loads start while the running batch is full.",
    "probe_forward": "From 0.35, /health_generate calls it on each worker.",
}
