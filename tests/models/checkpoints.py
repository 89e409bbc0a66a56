"""Builds the seeded checkpoint of a case in the catalogue."""

import copy
import json

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tests.models.catalogue import SMALL
from tests.support.tiny_models import rename_weights
from tests.support.truth import ASSEMBLED

_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SMALL_TOWER = {
    **dict.fromkeys(["hidden_size", "intermediate_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "depth"], 1),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads"], 2),
    "head_dim": 16,
    "out_hidden_size": SMALL["hidden_size"],
}


def write_checkpoint(case, folder):
    """Saves it, and makes transformers' reading of it the truth for `folder`."""
    loader = AutoModelForImageTextToText if case.text_model else AutoModelForCausalLM
    config = _vision_config(case) if case.text_model else _text_config(case)
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32)
    for tensor in model.state_dict().values():
        # Norms, biases and some routers start at constants that hide mistakes.
        if tensor.is_floating_point() and len(tensor.unique()) == 1:
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)

    truth = loader.from_pretrained(
        folder,
        config=type(config).from_pretrained(folder),
        dtype=torch.float32,
        attn_implementation="eager",
    )
    if case.departure and case.departure.imitate:
        case.departure.imitate(truth)
    ASSEMBLED[str(folder)] = truth.eval()
    saved = folder / "config.json"
    saved.write_text(json.dumps(json.loads(saved.read_text()) | case.served_config))
    if case.renamed:
        rename_weights(folder, *case.renamed)


def _config(model_type, /, **fields):
    """`AutoConfig` would give vLLM's own class, where an earlier engine has registered one."""
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])(**fields)


def _text_config(case):
    default = _config(case.model_type).to_dict()
    sizes = {key: size for key, size in SMALL.items() if type(default.get(key)) in (int, float)}
    if (default.get("n_group") or 1) > 1:
        sizes |= {"n_group": 4, "topk_group": 2}
    if "kv_lora_rank" in default:
        # Latent attention has a key for every head, and its `head_dim` is the rotated part.
        sizes["num_key_value_heads"] = SMALL["num_attention_heads"]
        if "head_dim" in sizes:
            sizes["head_dim"] = SMALL["qk_rope_head_dim"]
    fields = sizes | _SPECIAL_TOKENS | copy.deepcopy(case.config)
    return _config(case.model_type, **fields)


def _vision_config(case):
    text = _text_config(case.text_model)
    tower = _config(case.model_type).vision_config
    tower = (tower or _config(f"{case.model_type}_vision")).to_dict()
    return _config(
        case.model_type,
        text_config=text.to_dict(),
        vision_config=tower | {key: size for key, size in _SMALL_TOWER.items() if key in tower},
        tie_word_embeddings=text.tie_word_embeddings,
    )
