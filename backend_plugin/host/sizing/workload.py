"""A rough measure of a model's arithmetic, from its config. It only steers defaults."""

from dataclasses import dataclass

from vllm.config import ModelConfig

_MATRIX_OPS_PER_LAYER = 4
# With fewer rows than this, a matrix product waits for its weights and takes as long.
_LEAST_ROWS = 8


@dataclass(frozen=True)
class Workload:
    layers: int
    multiplies_per_token: int
    tokens_per_expert_row: int  # in a step of this many tokens, an expert gets one; 1 if dense

    @classmethod
    def of(cls, model: ModelConfig) -> "Workload":
        hidden, layers = model.get_hidden_size(), max(1, model.get_total_num_hidden_layers())
        text, chosen = model.hf_text_config, max(1, model.get_num_experts_per_tok() or 0)
        widths = (getattr(text, name, 0) for name in ("moe_intermediate_size", "intermediate_size"))
        inner = next((width for width in widths if width and isinstance(width, int)), 4 * hidden)
        # Attention's projections are about three squares, and a gated MLP has three matrices.
        per_layer = 3 * hidden * hidden + 3 * hidden * inner * chosen
        return cls(layers, max(1, layers * per_layer), max(1, model.get_num_experts() // chosen))

    def multiplies_per_op(self, tokens: int) -> float:
        ops = self.layers * _MATRIX_OPS_PER_LAYER
        return max(tokens, _LEAST_ROWS) * self.multiplies_per_token / ops
