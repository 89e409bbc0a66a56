"""Translates between a layer's name in the checkpoint and its name in vLLM's model."""

from collections.abc import Iterable

from vllm.model_executor.models.utils import WeightsMapper

# A layer that has any of these tensors is quantized.
_QUANTIZED_KINDS = (
    ".deq_scale",
    ".qweight",
    ".scales",
    ".weight_packed",
    ".weight_scale",
    "_scale_inv",
    "_proj_scale",
)


class LayerNames:
    """vLLM's mappers rename in one direction only. To get the other, this applies them to every
    name in the checkpoint. A name that it does not know translates to itself."""

    def __init__(self, tensor_names: Iterable[str] = ()) -> None:
        # Mappers are written for tensors' names, and a pattern may need the dot after the layer.
        origins = {name: _layer_of(name) for name in tensor_names}
        self._quantized = {origins[name] for name in origins if name.endswith(_QUANTIZED_KINDS)}
        self.has_no_quantized_experts = bool(origins) and not any(
            ".experts." in f"{name}." for name in self._quantized
        )
        self._index(origins)

    def rename(self, mapper: WeightsMapper) -> None:
        """A model that contains other models may apply several mappers, one after another."""
        self._index(mapper.apply_dict(self._origins))

    def in_checkpoint(self, vllm_name: str) -> str:
        return self._to_checkpoint.get(vllm_name, vllm_name)

    def in_vllm(self, checkpoint_name: str) -> str:
        return self._to_vllm.get(checkpoint_name, checkpoint_name)

    def holds_floats(self, vllm_name: str) -> bool:
        """Whether the checkpoint is known to have the layer, and not quantized."""
        origin = self._to_checkpoint.get(vllm_name)
        return origin is not None and origin not in self._quantized

    def is_quantized(self, vllm_name: str) -> bool:
        return self._to_checkpoint.get(vllm_name) in self._quantized

    def experts_in(self, vllm_name: str) -> list[str]:
        """The layers that the checkpoint has for a layer of experts, under vLLM's names."""
        return self._experts.get(vllm_name, [])

    def _index(self, origins: dict[str, str]) -> None:
        """`origins` maps each tensor's current name to its layer's name in the checkpoint."""
        self._origins = origins
        self._to_checkpoint = {_layer_of(name): origin for name, origin in origins.items()}
        self._to_vllm = {origin: _layer_of(name) for name, origin in origins.items()}
        self._experts: dict[str, list[str]] = {}
        for name in sorted(self._to_checkpoint):
            parent, found, _ = f"{name}.".partition(".experts.")
            if found:
                self._experts.setdefault(f"{parent}.experts", []).append(name)


def runs_of(name: str) -> list[str]:
    """Every run of consecutive parts of a dotted name, the longest first."""
    parts = name.split(".")
    return [
        ".".join(parts[start : start + length])
        for length in range(len(parts), 0, -1)
        for start in range(len(parts) - length + 1)
    ]


def _layer_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]
