"""Walks the lists of this vLLM release, so that nothing new in them is ignored without a word."""

import ast
import dataclasses
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import vllm
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

from backend_plugin.host.startup.environment import (
    CPU_VARIABLES,
    LOGITS_PROCESSORS,
    MISLEADING_VARIABLES,
    WORKING_VARIABLES,
)
from backend_plugin.host.startup.flag_lists import IDLE_FLAGS, REFUSED_FLAGS, WORKING_FLAGS
from backend_plugin.host.worker import PluginWorker

# Variables that change nothing here, and so draw a warning. The pattern names libraries, hardware
# and features that this backend does not use, as whole words.
IDLE_FAMILIES = re.compile(
    "(^|_)(ROCM|XPU|TPU|XLA|FLASHINFER|DEEP_?GEMM|DEEPEP|DEEPEPLL|NIXL|TRITON|HUMMING|MARLIN|NCCL|"
    "PYNCCL|CUDA|CUDART|CUDAGRAPHS?|LORA|MOONCAKE|P2P)(_|$)"
)
IDLE_VARIABLES = {
    "ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN",
    "ALLREDUCE_USE_SYMM_MEM", "B12X_MOE_FP4_FORCE_A16",
    "COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD", "COMPILE_CACHE_SAVE_FORMAT",
    "COMPILE_ON_ONE_RANK", "CONFIDENTIAL_COMPUTE", "CPU_ATTN_SPLIT_KV", "CPU_CI_ENV",
    "CPU_INT4_W4A8", "DBO_COMM_SMS", "DCP_Q_REPLICATE", "DEBUG_DUMP_PATH", "DEBUG_WORKSPACE",
    "DISABLED_KERNELS", "DISABLE_COMPILE_CACHE", "DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION",
    "DISABLE_SHARED_EXPERTS_STREAM", "DP_MASTER_IP", "DP_MASTER_PORT", "DP_RANK", "DP_RANK_LOCAL",
    "EC_SIDE_CHANNEL_HOST", "EC_SIDE_CHANNEL_PORT", "ELASTIC_EP_DRAIN_REQUESTS",
    "ELASTIC_EP_SCALE_UP_LAUNCH", "ENABLE_FLA_PACKED_RECURRENT_DECODE", "ENABLE_GEMM_RS",
    "ENABLE_HPC_OPS", "ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING", "ENABLE_INDUCTOR_MAX_AUTOTUNE",
    "ENABLE_PREGRAD_PASSES", "ENABLE_STARTUP_PLAN", "ENGINE_ITERATION_TIMEOUT_S",
    "FASTSAFETENSORS_QUEUE_SIZE", "FLOAT32_MATMUL_PRECISION", "FORCE_AOT_LOAD", "FP8_MOE_REQUANT",
    "FP8_MOE_REQUANT_ACT", "GDN_DECODE_KERNEL", "GPU_NIC_PCIE_MAPPING", "GPU_SYNC_CHECK",
    "KIMI_K3_AUX_ATTN_RES_STREAM", "KIMI_K3_GEMM_AR", "KIMI_K3_SHARD_SP_SHARED_EXPERT",
    "KV_OFFLOAD_MAX_BATCH_DESCRIPTORS", "MAX_TOKENS_PER_EXPERT_FP4_MOE", "MOE_LOCALIZE_BACKFILL",
    "MOE_ROUTING_SIMULATION_STRATEGY", "MOE_SKIP_PADDING",
    "MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD", "MORI_EP_V2",
    "MULTI_STREAM_GEMM_TOKEN_THRESHOLD", "MXFP4_EMULATION_DEQUANT_AT_LOAD",
    "MXFP8_EMULATION_DEQUANT_AT_LOAD", "NIC_SELECTION_VARS", "NVTX_SCOPES_FOR_PROFILING",
    "PATTERN_MATCH_DEBUG", "PP_TRANSPORT", "RANDOMIZE_DP_DUMMY_INPUTS", "RAY_DP_PACK_STRATEGY",
    "RAY_DP_PLACEMENT_NODE_IPS", "RELOAD_MODE", "RESIDUAL_SP_MIN_TOKENS",
    "SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", "SKINNY_GEMM_MAX_WEIGHT_BYTES",
    "SPARSE_INDEXER_MAX_DECODE_LOGITS_MB", "SPARSE_INDEXER_MAX_LOGITS_MB", "SSM_CONV_STATE_LAYOUT",
    "STEP5_SHARD_SP_SHARED_EXPERT", "STRICT_QUANT_SCHEME", "TEST_FORCE_LOAD_FORMAT",
    "TUNED_CONFIG_FOLDER", "USE_AOT_COMPILE", "USE_BYTECODE_HOOK", "USE_DIRECT_DCP_A2A",
    "USE_DIRECT_DCP_KV_GATHER", "USE_DIRECT_DCP_Q_GATHER", "USE_FUSED_MOE_GROUPED_TOPK",
    "USE_FUSED_MQA_TOPK", "USE_LAYERNAME", "USE_LOCALITY_DOMAINS", "USE_MEGA_AOT_ARTIFACT",
    "USE_OINK_OPS", "USE_RAY_COMPILED_DAG_CHANNEL_TYPE", "USE_RAY_COMPILED_DAG_OVERLAP_COMM",
    "USE_RAY_WRAPPED_PP_COMM", "USE_SIMPLE_KV_OFFLOAD", "USE_STANDALONE_COMPILE",
    "WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY", "WEIGHT_OFFLOADING_DISABLE_UVA",
    "WSL2_ENABLE_PIN_MEMORY", "ZENTORCH_WEIGHT_PREPACK",
}  # fmt: skip

ENTRY_POINT_READERS = ("entry_points", "load_plugins_by_group")
# Groups that vLLM's front end or engine loads, whatever the model runner is.
LOADED_BY_VLLM = {
    "vllm.endpoint_plugins",
    "vllm.general_plugins",
    "vllm.io_processor_plugins",
    "vllm.platform_plugins",
    "vllm.stat_logger_plugins",
}

# Calls for which the method of vLLM's base class is right for our worker too.
INHERITED_CALLS = {
    "apply_model", "check_health", "disable_extensible_kv_cache",
    "extensible_kv_cache_unsupported_reason", "get_model_inspection",
    "has_incomplete_weight_update", "notify_kv_cache_ready", "release_late_interaction_query_cache",
    "reset_mm_cache", "set_kv_cache_layout", "set_mamba_block_size",
    "supports_draft_weight_updates",
}  # fmt: skip


@cache
def sources_with(word):
    texts = (path.read_bytes() for path in Path(vllm.__file__).parent.rglob("*.py"))
    return [ast.parse(text) for text in texts if word.encode() in text]


def test_every_flag_is_in_one_list():
    flags = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    assert flags - WORKING_FLAGS - IDLE_FLAGS - REFUSED_FLAGS == set()
    lists = [WORKING_FLAGS, IDLE_FLAGS, REFUSED_FLAGS]
    assert sum(map(len, lists)) == len(frozenset().union(*lists))


def test_every_variable_has_been_looked_at():
    names = {name[5:] for name in envs.environment_variables if name.startswith("VLLM_")}
    others = names - WORKING_VARIABLES - CPU_VARIABLES - IDLE_VARIABLES - {*MISLEADING_VARIABLES}
    assert {name for name in others if not IDLE_FAMILIES.search(name)} == set()


def test_a_family_of_variables_is_matched_by_whole_words():
    names = ["TPU_BUCKET", "USE_TPU", "MAX_OUTPUT_TOKENS", "EXPLORATION"]
    assert list(filter(IDLE_FAMILIES.search, names)) == ["TPU_BUCKET", "USE_TPU"]


def entry_point_groups(trees):
    """What is passed to the calls that read entry points. A constant is replaced by its value."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    constants = defaultdict(set)
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            constants[ast.unparse(node.targets[0])].add(node.value.value)
    return {
        name
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(ENTRY_POINT_READERS)
        for given in [*node.args, *(keyword.value for keyword in node.keywords)]
        for name in constants.get(ast.unparse(given), [ast.unparse(given).strip("'")])
    } - {"group"}  # the parameter that load_plugins_by_group passes on


def test_an_entry_point_group_is_seen_whatever_its_name():
    source = (
        "A = 'vllm.x.io'; entry_points(group=A); load_plugins_by_group('hook'); entry_points(f())"
    )
    assert entry_point_groups([ast.parse(source)]) == {"vllm.x.io", "hook", "f()"}


def test_every_entry_point_group_is_loaded_or_refused():
    trees = [tree for reader in ENTRY_POINT_READERS for tree in sources_with(reader)]
    assert entry_point_groups(trees) == {*LOADED_BY_VLLM, LOGITS_PROCESSORS}


def test_every_call_to_a_worker_is_answered_or_refused_by_name():
    calls = {
        method.value
        for tree in sources_with("collective_rpc")
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and "collective_rpc" in ast.unparse(node.func)
        for method in [*node.args[:1], *(k.value for k in node.keywords if k.arg == "method")]
        if isinstance(method, ast.Constant)
    }
    assert {"execute_model", "sleep", "add_lora"} <= calls
    ours = {
        name
        for owner in PluginWorker.__mro__
        if owner.__module__.startswith("backend_plugin")
        for name in vars(owner)
    }
    inherited = INHERITED_CALLS & vars(WorkerBase).keys()
    # vLLM's wrappers answer some calls themselves. Older releases have one more wrapper for Ray.
    of_ray_wrapper = {"adjust_rank"} if sources_with("def adjust_rank(") else set()
    assert calls - ours - inherited - vars(WorkerWrapperBase).keys() - of_ray_wrapper == set()
