"""A tiny Ling 2.5. transformers has none, so its DeepSeek-V3 gets a lightning attention layer."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional

from tests.support.drafters import write
from tests.support.tiny_models import model_folder, roughen, tiny_config
from tests.support.truth import ASSEMBLED

HEADS, SIZE, GROUPS, EPSILON, BASE = 4, 8, 2, 1e-6, 1e4


class LightningAttention(nn.Module):
    """The quadratic form, which keeps no state. Half of each head is rotated."""

    def __init__(self, hidden):
        super().__init__()
        self.query_key_value = nn.Linear(hidden, 3 * HEADS * SIZE, bias=False)
        self.g_proj = nn.Linear(hidden, HEADS * SIZE, bias=False)
        self.dense = nn.Linear(HEADS * SIZE, hidden, bias=False)
        self.query_layernorm, self.key_layernorm = (nn.RMSNorm(SIZE, EPSILON) for _ in range(2))
        self.g_norm = nn.RMSNorm(HEADS * SIZE)

    def forward(self, hidden_states, **_):
        (x,), positions = hidden_states, torch.arange(hidden_states.shape[1])
        query, key, value = self.query_key_value(x).unflatten(1, (3, HEADS, SIZE)).unbind(1)
        query, key = _rotate(self.query_layernorm(query)), _rotate(self.key_layernorm(key))
        slopes = 2 ** (-8 * torch.arange(1, HEADS + 1) / HEADS) * (1 + 1e-5)
        decay = (-slopes[:, None, None] * (positions[:, None] - positions).abs()).exp().tril()
        mixed = torch.einsum("qhd,khd,hqk,khv->qhv", query * SIZE**-0.5, key, decay, value)
        groups = mixed.reshape(len(x), GROUPS, -1)
        normed = functional.rms_norm(groups, groups.shape[2:], eps=EPSILON).flatten(1)
        return self.dense(normed * self.g_norm.weight * self.g_proj(x).sigmoid())[None], None


def _rotate(x):
    real, imaginary, plain = x.split([SIZE // 4, SIZE // 4, SIZE // 2], 2)
    angles = torch.arange(len(x))[:, None, None] * BASE ** (-torch.arange(SIZE // 4) / (SIZE // 4))
    turned = torch.complex(real, imaginary) * torch.polar(torch.ones(()), angles)
    return torch.cat([turned.real, turned.imag, plain], 2)


@cache
def tiny_ling():
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = tiny_config("deepseek-v3", first_k_dense_replace=2)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.model.layers[0].self_attn = LightningAttention(config.hidden_size)
    weights = {
        name.replace("embed_tokens", "word_embeddings")
        .replace("o_proj", "dense")
        .replace("self_attn", "attention"): weight
        for name, weight in roughen(model).state_dict().items()
    }
    published = {
        "architectures": ["BailingMoeV2_5ForCausalLM"],
        "layer_group_size": 2,
        "head_dim": SIZE,
        "group_norm_size": GROUPS,
        "use_qk_norm": True,
        "use_bias": False,
        "use_qkv_bias": False,
        "num_experts": 8,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": BASE,
            "partial_rotary_factor": 0.5,
        },
    }
    folder = model_folder("ling")
    write(folder, weights, {**config.to_dict(), **published})
    ASSEMBLED[str(folder)] = model
    return str(folder)
