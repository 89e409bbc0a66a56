"""The fields of a family's config that no single key of a GGUF file gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from backend_plugin.host.gguf.file import TensorPlace
from backend_plugin.host.gguf.rope import ROPE_DIVISORS, window_rope
from backend_plugin.host.quantization.fields import refuse_problems, shown


class Source(NamedTuple):
    given: Mapping[str, Any]  # the architecture's keys, each of which has been checked alone
    tensors: Mapping[str, TensorPlace]
    config: Mapping[str, Any]  # the fields that are known so far

    def by_layer(self, key: str) -> list[Any]:
        """The key holds either one value for all layers, or one for each."""
        value, layers = self.given[key], self.config["num_hidden_layers"]
        values = value if isinstance(value, list) else [value] * layers
        _require(len(values) == layers, f"{len(values)} values of {key} for {layers} layers")
        return values


def llama(source: Source) -> dict[str, Any]:
    return {
        "attention_bias": "blk.0.attn_q.bias" in source.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in source.tensors,
    }


def mistral3(source: Source) -> dict[str, Any]:
    given, rope = source.given, dict(source.config["rope_parameters"])
    fields: dict[str, Any] = {"rope_parameters": rope}
    if rope["rope_type"] == "yarn":
        rope["beta_fast"] = given.get("rope.scaling.yarn_beta_fast", 32.0)
        rope["beta_slow"] = given.get("rope.scaling.yarn_beta_slow", 1.0)
        if multiplier := given.get("rope.scaling.yarn_log_multiplier"):
            rope.update(mscale=1.0, mscale_all_dim=multiplier)
    if beta := given.get("attention.temperature_scale"):
        trained = given.get("rope.scaling.original_context_length", given["context_length"])
        fields["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": trained}
    return fields


def delta_net(source: Source) -> dict[str, Any]:
    given, _, config = source
    heads, turned = config["linear_num_value_heads"], given["rope.dimension_count"]
    _require(
        heads % given["ssm.group_count"] == 0 and given["ssm.inner_size"] % heads == 0,
        f"ssm.time_step_rank {heads}, which does not fit ssm.group_count and ssm.inner_size",
    )
    _require(
        turned <= config["head_dim"] and turned % 2 == 0,
        f"rope.dimension_count {turned} beside heads of size {config['head_dim']}",
    )
    if "attention.recurrent_layers" in given:
        recurrent = source.by_layer("attention.recurrent_layers")
    else:
        interval = given.get("full_attention_interval", 4)
        recurrent = [(layer + 1) % interval for layer in range(config["num_hidden_layers"])]
    share = {"partial_rotary_factor": turned / config["head_dim"]}
    return share | {
        "layer_types": ["linear_attention" if x else "full_attention" for x in recurrent],
        "linear_value_head_dim": given["ssm.inner_size"] // heads,
        "rope_parameters": config["rope_parameters"] | share,
    }


def gemma2(source: Source) -> dict[str, Any]:
    return _gemma_scale(source.config, layers_of_27b=46)


def gemma3(source: Source) -> dict[str, Any]:
    return _gemma_scale(source.config, layers_of_27b=62) | _rope_by_kind(source)


def gemma4(source: Source) -> dict[str, Any]:
    given, tensors, config = source
    _require(ROPE_DIVISORS in tensors, f"no {ROPE_DIVISORS}")
    slides = source.by_layer("attention.sliding_window_pattern")
    # transformers would give the last layer full attention anyway.
    _require(not slides[-1], "a sliding window in the last layer")
    sharing = config["num_kv_shared_layers"]
    with_cache = slides[: max(len(slides) - sharing, 0)]
    _require(set(with_cache) == set(slides), f"attention.shared_kv_layers set to {sharing}")
    head_size = given["attention.key_length_swa"]
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        value = given.get(key, head_size)
        _require(value == head_size, f"{key} {value} beside heads of size {head_size}")

    keys_are_values = f"blk.{slides.index(False)}.attn_v.weight" not in tensors
    heads = source.by_layer("attention.head_count_kv")
    full_heads = heads[-1] if keys_are_values else heads[0]
    _require(
        heads == [heads[0] if x else full_heads for x in slides],
        f"attention.head_count_kv set to {shown(heads)}",
    )
    widths = source.by_layer("feed_forward_length")
    is_doubled = widths == [widths[0]] * len(with_cache) + [2 * widths[0]] * sharing
    _require(is_doubled or len(set(widths)) == 1, f"feed_forward_length set to {shown(widths)}")
    return {
        "attention_k_eq_v": keys_are_values,
        "global_head_dim": config["head_dim"],
        "head_dim": head_size,
        "intermediate_size": widths[0],
        "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
        "num_global_key_value_heads": full_heads,
        "num_key_value_heads": heads[0],
        "use_double_wide_mlp": is_doubled,
        "vocab_size_per_layer_input": config["vocab_size"],
        **_rope_by_kind(source),
        **(_gemma4_experts(given) if given.get("expert_count") else {}),
    }


def _gemma4_experts(given: Mapping[str, Any]) -> dict[str, Any]:
    names = {
        "expert_count": "num_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_used_count": "top_k_experts",
    }
    refuse_problems("GGUF", [f"no {key}" for key in names if not given.get(key)])
    return {name: given[key] for key, name in names.items()} | {"enable_moe_block": True}


def _gemma_scale(config: Mapping[str, Any], layers_of_27b: int) -> dict[str, Any]:
    """The file lacks the attention's scale. Only the 27B models take it from the hidden size."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    size = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": size}


def _rope_by_kind(source: Source) -> dict[str, Any]:
    full, sliding = source.config["rope_parameters"], window_rope(source.given)
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _require(holds: bool, problem: str) -> None:
    refuse_problems("GGUF", [] if holds else [problem])
