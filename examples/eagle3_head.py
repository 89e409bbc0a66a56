"""An EAGLE3 draft head in plain torch, in the checkpoint format that vLLM loads."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional


def tapped_layers(layer_count: int) -> list[int]:
    """The target's layers whose inputs the head reads: a low, a middle and a high one."""
    return [min(2, layer_count - 3), layer_count // 2, max(layer_count - 3, layer_count // 2 + 1)]


class Eagle3Head(nn.Module):
    """Position p joins the target's features at p with token p + 1, and predicts token p + 2."""

    def __init__(self, target_config: Any, vocabulary: Tensor) -> None:
        """`vocabulary` lists, in order, the target's tokens that the head may draft."""
        super().__init__()
        self.config, self.vocabulary = target_config, vocabulary
        hidden, inner = target_config.hidden_size, target_config.intermediate_size
        self.head_size = target_config.head_dim
        query_width = target_config.num_attention_heads * self.head_size
        kv_width = target_config.num_key_value_heads * self.head_size

        def linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({k: nn.Linear(*shape, bias=False) for k, shape in shapes.items()})

        def norm() -> nn.RMSNorm:
            return nn.RMSNorm(hidden, target_config.rms_norm_eps)

        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.input_layernorm, self.hidden_norm = norm(), norm()
        self.self_attn = linears(
            q_proj=(2 * hidden, query_width),
            k_proj=(2 * hidden, kv_width),
            v_proj=(2 * hidden, kv_width),
            o_proj=(query_width, hidden),
        )
        self.post_attention_layernorm = norm()
        self.mlp = linears(
            gate_proj=(hidden, inner), up_proj=(hidden, inner), down_proj=(inner, hidden)
        )
        self.norm = norm()
        self.lm_head = nn.Linear(hidden, len(vocabulary), bias=False)

    def forward(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """Both are [batch, tokens, hidden]. The result feeds `logits`, and the next draft."""
        joined = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(hidden)], -1)
        query, key, value = (
            self.self_attn[f"{name}_proj"](joined)
            .unflatten(-1, (-1, self.head_size))
            .transpose(1, 2)
            for name in "qkv"
        )
        mixed = functional.scaled_dot_product_attention(
            self._rotate(query), self._rotate(key), value, is_causal=True, enable_gqa=True
        )
        hidden = hidden + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        x = self.post_attention_layernorm(hidden)
        gated = functional.silu(self.mlp["gate_proj"](x)) * self.mlp["up_proj"](x)
        return hidden + self.mlp["down_proj"](gated)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.norm(hidden))

    def save(self, folder: Path) -> None:
        weights = {
            name if name.startswith(("fc.", "norm.", "lm_head.")) else f"midlayer.{name}": weight
            for name, weight in self.state_dict().items()
        }
        weights["d2t"] = self.vocabulary - torch.arange(len(self.vocabulary))
        config = {
            **self.config.to_dict(),
            "architectures": ["LlamaForCausalLMEagle3"],
            "num_hidden_layers": 1,
            "draft_vocab_size": len(self.vocabulary),
            "tie_word_embeddings": False,
            "eagle_aux_hidden_state_layer_ids": tapped_layers(self.config.num_hidden_layers),
        }
        folder.mkdir(parents=True, exist_ok=True)
        save_file(weights, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    def _rotate(self, x: Tensor) -> Tensor:
        exponents = torch.arange(0, self.head_size, 2) / -self.head_size
        frequencies = self.config.rope_parameters["rope_theta"] ** exponents
        angles = torch.arange(x.shape[2])[:, None] * frequencies
        (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
