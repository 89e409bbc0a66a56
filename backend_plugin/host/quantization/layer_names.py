"""Translates between a layer's name in the checkpoint and its name in vLLM's model."""

from collections.abc import Iterable

from vllm.model_executor.models.utils import WeightsMapper


class LayerNames:
    """vLLM's mappers rename in one direction only. To get the other, this applies them to every
    name in the checkpoint. A name that it does not know translates to itself."""

    def __init__(self, tensor_names: Iterable[str] = ()) -> None:
        # Mappers are written for tensors' names, and a pattern may need the dot after the layer.
        self._index({name: _layer_of(name) for name in tensor_names})

    def rename(self, mapper: WeightsMapper) -> None:
        """A model that contains other models may apply several mappers, one after another."""
        self._index(mapper.apply_dict(self._origins))

    def in_checkpoint(self, vllm_name: str) -> str:
        return self._to_checkpoint.get(vllm_name, vllm_name)

    def in_vllm(self, checkpoint_name: str) -> str:
        return self._to_vllm.get(checkpoint_name, checkpoint_name)

    def _index(self, origins: dict[str, str]) -> None:
        """`origins` maps each tensor's current name to its layer's name in the checkpoint."""
        self._origins = origins
        self._to_checkpoint = {_layer_of(name): origin for name, origin in origins.items()}
        self._to_vllm = {origin: _layer_of(name) for name, origin in origins.items()}


def _layer_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]
