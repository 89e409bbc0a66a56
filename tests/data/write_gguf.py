"""Writes the tiny files in gguf/, with llama.cpp's own converter and quantizer.

    python tests/data/write_gguf.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE_PROGRAM

`logits.safetensors` has what transformers computes for `PROMPT`. Most models get weights that their
type holds exactly, so their logits come from the original, and not from any reader of GGUF.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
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
    # Each token uses every expert, so that rounded activations cannot change which are chosen.
    "qwen3-moe": ("qwen3_moe", "Q8_0", {**EXPERTS, "num_experts": 2, "num_hidden_layers": 2}),
    "gemma": ("gemma", "Q8_0", GEMMA),
    "gemma2": (
        "gemma2", "Q4_0", {**WINDOWED, "num_hidden_layers": 2, "attn_logit_softcapping": 1.0}
    ),
    "gemma3": (
        "gemma3_text", "Q4_0", {**WINDOWED, "num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}
    ),
}  # fmt: skip


@torch.no_grad()
def seeded_model(model_type, kind, settings):
    import gguf

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**SIZES, **settings})
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.dim() == 1:
            weight += 0.2 * torch.randn_like(weight)
        elif kind in gguf.GGMLQuantizationType.__members__:
            stored = gguf.GGMLQuantizationType[kind]
            weight.copy_(
                torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), stored), stored))
            )
    return model


def convert(source, target):
    """The converter accepts only tokenizers that it knows, so these models get none."""
    import conversion
    import gguf

    architecture = AutoConfig.from_pretrained(source).architectures[0]

    class WithoutTokenizer(conversion.get_model_class(architecture)):
        model_arch = conversion.get_model_class(architecture).model_arch

        def set_vocab(self):
            self._set_vocab_none()
            self.gguf_writer.add_vocab_size(SIZES["vocab_size"])

    # For Gemma 3, it counts the tokens all the same.
    words = ", ".join(f'"{index}": {index}' for index in range(SIZES["vocab_size"]))
    (source / "tokenizer.json").write_text(
        f'{{"model": {{"vocab": {{{words}}}}}, "added_tokens": []}}'
    )
    WithoutTokenizer(source, gguf.LlamaFileType.ALL_F32, target, model_name="tiny").write()


def main(llama_cpp, quantizer):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    FOLDER.mkdir(exist_ok=True)
    logits = {}
    for name, (model_type, kind, settings) in MODELS.items():
        model, target = seeded_model(model_type, kind, settings), FOLDER / f"{name}.gguf"
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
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
