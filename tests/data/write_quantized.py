"""Writes the tiny quantized checkpoints beside this file, each with its own library.

They need other releases of torch and transformers than vLLM does, so the tests do not install them.
In an environment with `gptqmodel` 7.6, with `auto-round` 0.16, with `llmcompressor` 0.15, or with
`autoawq` 0.2.9 and `transformers` 4.51:

    python tests/data/write_quantized.py gptq|auto-round|llm-compressor|awq

`logits.safetensors` has what the library itself computes from the checkpoint, for `PROMPT`.
"""

import copy
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB = 64
PROMPT = [5, 41, 17, 60, 23, 8, 33, 12]
FOLDER = Path(__file__).parent


def write_source(folder, model_type="llama", **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 256}
    config = AutoConfig.for_model(
        model_type, vocab_size=VOCAB, initializer_range=0.2, **sizes, **heads, **more
    )
    AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, "w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    tokenizer.save_pretrained(folder)
    return tokenizer, torch.randint(3, VOCAB, (16, 64)).tolist()


def write_experts(folder):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return write_source(folder, "qwen3_moe", head_dim=16, norm_topk_prob=True, **experts)


def keep(written, name, model):
    target = FOLDER / name
    target.mkdir(exist_ok=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copy(Path(written, file), target)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT])).logits[0].float()
    (target / "expected").mkdir(exist_ok=True)
    save_file({"logits": logits}, target / "expected/logits.safetensors")


def gptq(source, written):
    os.cpu_count = lambda: 4  # with fewer, the library fails to import
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    _, samples = write_source(source)
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples]
    for name, settings in {
        "gptq-4": {"bits": 4, "group_size": 32},
        "gptq-4-zeros": {"bits": 4, "group_size": 64, "sym": False, "format": "gptq_v2"},
        "gptq-8": {"bits": 8, "group_size": -1, "dynamic": {"-:.*o_proj": {}}},
    }.items():
        config = QuantizeConfig(
            desc_act=False, act_group_aware=False, device="cpu", offload_to_disk=False, **settings
        )
        model = GPTQModel.load(source, config)
        model.quantize(samples)
        model.save(written)
        keep(written, name, GPTQModel.load(written, device="cpu", backend=BACKEND.TORCH))


def awq(source, written):
    from awq import AutoAWQForCausalLM

    tokenizer, samples = write_source(source)
    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    model.quantize(tokenizer, settings, calib_data=samples, max_calib_seq_len=64)
    model.save_quantized(written)
    keep(written, "awq-4", model.model)


def auto_round(source, written):
    from auto_round import AutoRound

    write_experts(source)
    for name, symmetric in {"auto-round-moe": True, "auto-round-moe-zeros": False}.items():
        layers = {"o_proj": {"bits": 16}, "down_proj": {"bits": 8, "group_size": 64}}
        settings = {"bits": 4, "group_size": 32, "sym": symmetric, "layer_config": layers}
        tool = AutoRound(source, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
        tool.quantize_and_save(Path(written, name).as_posix(), format="auto_round")
        folder = next(Path(written, name).rglob("config.json")).parent
        keep(folder, name, AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"))


def llm_compressor(source, written):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    tokenizer, _ = write_experts(source)
    for name, scheme in {"fp8-moe": "FP8_DYNAMIC", "nvfp4-moe": "NVFP4A16"}.items():
        model = AutoModelForCausalLM.from_pretrained(source)
        ignored = ["lm_head", "re:.*mlp.gate$"]
        recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=ignored)
        oneshot(model=model, processor=tokenizer, recipe=recipe)
        # The files are not read back, because transformers drops NVFP4 experts' global scales.
        unsaved = copy.deepcopy(model)
        # The library would round the activations to FP8 as well, which the plugin does not.
        for layer in unsaved.modules():
            if hasattr(layer, "quantization_scheme"):
                layer.quantization_scheme.input_activations = None
        model.save_pretrained(written, save_compressed=True)
        keep(written, name, unsaved)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as written:
        tools = {
            "gptq": gptq,
            "awq": awq,
            "auto-round": auto_round,
            "llm-compressor": llm_compressor,
        }
        tools[sys.argv[1]](source, written)
