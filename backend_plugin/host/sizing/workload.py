"""A rough measure of a model's arithmetic, from its config. It only steers defaults."""

from dataclasses import dataclass

from vllm.config import ModelConfig

_MATRIX_OPS_PER_LAYER = 4
# A GEMM with fewer rows than this is no faster, because reading the weights takes the time.
_LEAST_ROWS = 8


@dataclass(frozen=True)
class Workload:
    layers: int
    multiplies_per_token: int
    # A step of this many tokens gives each expert one token, on average. It is 1 for a dense model.
    tokens_per_expert_row: int

    @classmethod
    def of(cls, model: ModelConfig) -> "Workload":
        hidden, layers = model.get_hidden_size(), max(1, model.get_total_num_hidden_layers())
        text, chosen = model.hf_text_config, max(1, model.get_num_experts_per_tok() or 0)
        widths = (getattr(text, name, 0) for name in ("moe_intermediate_size", "intermediate_size"))
        inner = next((width for width in widths if width and isinstance(width, int)), 4 * hidden)
        # Attention's projections add up to about three square matrices. A gated MLP has three too.
        per_layer = 3 * hidden * hidden + 3 * hidden * inner * chosen
        return cls(layers, max(1, layers * per_layer), max(1, model.get_num_experts() // chosen))

    def weights_per_op(self) -> float:
        return self.multiplies_per_token / (self.layers * _MATRIX_OPS_PER_LAYER)

    def multiplies_per_op(self, tokens: int) -> float:
        return max(tokens, _LEAST_ROWS) * self.weights_per_op()
