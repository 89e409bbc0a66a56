"""Writes the tiny files in gguf/, with llama.cpp's own converter and quantizer.

    python tests/data/write_gguf.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE_PROGRAM [NAME ...]

`logits.safetensors` has what transformers computes for `PROMPT`. Most models get weights that their
type holds exactly, so their logits come from the original, and not from any reader of GGUF.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

FOLDER = Path(__file__).parent / "gguf"
PROMPT = [(7 * index * index + 5) % 61 for index in range(40)]

SIZES = {
    "vocab_size": 72, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
    "initializer_range": 0.08, "tie_word_embeddings": False,
}  # fmt: skip
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
}  # fmt: skip
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GEMMA = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "tie_word_embeddings": True}
WINDOWED = {**GEMMA, "sliding_window": 8, "query_pre_attn_scalar": 16}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
# Each of two key heads has three value heads, so that tiling them is not its own inverse.
DELTA_NET = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "linear_key_head_dim": 16, "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5},
}  # fmt: skip
# Each token uses every expert, so that rounded activations cannot change which are chosen.
ALL_EXPERTS = {**EXPERTS, "num_experts": 2}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
ALTERNATING = ["sliding_attention", "full_attention"]
GEMMA4 = {
    "head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "tie_word_embeddings": True,
    "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": SIZES["vocab_size"],
}  # fmt: skip
MINISTRAL_ROPE = YARN | {
    "original_max_position_embeddings": 16, "factor": 16.0, "beta_fast": 2.0, "beta_slow": 0.25,
    "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5,
}  # fmt: skip
# For each file: its model_type, its type in llama-quantize, and its own settings.
MODELS = {
    "llama": ("llama", "Q4_0", {"rope_parameters": LLAMA3, "num_key_value_heads": 1}),
    "llama-f16": ("llama", "F16", {"attention_bias": True, "tie_word_embeddings": True}),
    "llama-mixed": ("llama", "Q4_K_M", {"hidden_size": 256, "intermediate_size": 256}),
    "mixtral": ("mixtral", "Q4_0", {"num_local_experts": 4}),
    "qwen2": ("qwen2", "Q8_0", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen2-moe": ("qwen2_moe", "Q4_0", {**EXPERTS, "shared_expert_intermediate_size": 32}),
    "qwen3": ("qwen3", "Q4_0", {"head_dim": 32}),
    "qwen3-moe-routed": ("qwen3_moe", "Q4_0", {**EXPERTS, "norm_topk_prob": True}),
    "qwen3-moe": ("qwen3_moe", "Q8_0", {**ALL_EXPERTS, "num_hidden_layers": 2}),
    "qwen3-next": ("qwen3_next", "Q4_0", {**DELTA_NET, **EXPERTS, **SHARED_EXPERT}),
    # Each of two ranks gets two key heads, and so its own value heads are tiled too.
    "qwen35": ("qwen3_5_text", "Q8_0", {
        **DELTA_NET, "linear_num_key_heads": 4, "linear_num_value_heads": 12,
        "tie_word_embeddings": True,
    }),
    "qwen35-moe": ("qwen3_5_moe_text", "Q5_0", {**DELTA_NET, **ALL_EXPERTS, **SHARED_EXPERT}),
    "qwen35-moe-routed": ("qwen3_5_moe_text", "Q4_0", {**DELTA_NET, **EXPERTS, **SHARED_EXPERT}),
    "gemma": ("gemma", "Q8_0", GEMMA),
    "gemma2": (
        "gemma2", "Q4_0", {**WINDOWED, "num_hidden_layers": 2, "attn_logit_softcapping": 1.0}
    ),
    "gemma3": (
        "gemma3_text", "Q4_0", {**WINDOWED, "num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}
    ),
    # This is like E2B, and the next is like 26B-A4B.
    "gemma4": ("gemma4_text", "Q8_0", {
        **GEMMA4, "num_hidden_layers": 4, "layer_types": ALTERNATING * 2,
        "hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
    }),
    "gemma4-moe": ("gemma4_text", "Q4_0", {
        **GEMMA4, "num_hidden_layers": 2, "layer_types": ALTERNATING,
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 64,
    }),
    "mistral3": ("ministral3", "Q4_0", {"head_dim": 32, "rope_parameters": MINISTRAL_ROPE}),
}  # fmt: skip


@torch.no_grad()
def seeded_model(model_type, kind, settings):
    import gguf

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**SIZES, **settings})
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    scalars = [(name, x) for name, x in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        if name.endswith(("A_log", "dt_bias")):
            weight.normal_(-1, 1)  # With transformers' values, a state would forget at once.
        elif weight.dim() == 1 or "conv1d" in name:
            weight += 0.2 * torch.randn_like(weight)
            if model_type == "gemma4_text" and "q_norm" in name:
                weight /= len(weight) ** 0.5  # Gemma 4 leaves the attention's scale to this norm.
        elif kind in gguf.GGMLQuantizationType.__members__:
            stored = gguf.GGMLQuantizationType[kind]
            weight.copy_(
                torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), stored), stored))
            )
    return model


def add_mtp_layer(folder):
    """Published checkpoints have one, and transformers does not. This copies the last layer."""
    tensors = load_file(folder / "model.safetensors")
    last, size = f"layers.{DELTA_NET['num_hidden_layers'] - 1}.", SIZES["hidden_size"]
    mtp = {
        f"layers.0.{name.split(last)[1]}": x.clone() for name, x in tensors.items() if last in name
    }
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    mtp |= {f"{name}.weight": torch.zeros(size) for name in norms}
    mtp["fc.weight"] = torch.zeros(size, 2 * size)
    save_file(tensors | {f"mtp.{name}": x for name, x in mtp.items()}, folder / "model.safetensors")


def convert(source, target):
    """The converter accepts only tokenizers that it knows, so these models get none."""
    import conversion
    import gguf

    architecture = AutoConfig.from_pretrained(source).architectures[0]
    converter = conversion.get_model_class(architecture)
    # Mistral 3's class only hands the work to this one.
    converter = getattr(converter, "Ministral3Model", converter)

    class WithoutTokenizer(converter):
        model_arch = converter.model_arch

        def set_vocab(self):
            self._set_vocab_none()
            self.gguf_writer.add_vocab_size(SIZES["vocab_size"])

    # For Gemma 3, it counts the tokens all the same.
    words = ", ".join(f'"{index}": {index}' for index in range(SIZES["vocab_size"]))
    (source / "tokenizer.json").write_text(
        f'{{"model": {{"vocab": {{{words}}}}}, "added_tokens": []}}'
    )
    WithoutTokenizer(source, gguf.LlamaFileType.ALL_F32, target, model_name="tiny").write()


def main(llama_cpp, quantizer, *names):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    FOLDER.mkdir(exist_ok=True)
    logits = load_file(FOLDER / "logits.safetensors") if names else {}
    logits = {name: x.clone() for name, x in logits.items()}  # The file will be overwritten.
    for name in names or MODELS:
        model_type, kind, settings = MODELS[name]
        model, target = seeded_model(model_type, kind, settings), FOLDER / f"{name}.gguf"
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            if "linear_num_key_heads" in settings:
                add_mtp_layer(Path(folder))
            convert(Path(folder), floats := Path(folder, "floats.gguf"))
            is_mixed = kind == "Q4_K_M"
            flags = [] if is_mixed else ["--pure"]
            subprocess.run([quantizer, *flags, floats, target, kind], check=True)
        if is_mixed:
            model = AutoModelForCausalLM.from_pretrained(
                FOLDER, gguf_file=target.name, dtype=torch.float32
            )
        with torch.no_grad():
            logits[name] = model(torch.tensor([PROMPT])).logits[0]
    save_file(logits, FOLDER / "logits.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
