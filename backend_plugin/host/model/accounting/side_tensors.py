"""The tensors of a quantized checkpoint that describe a weight, and that vLLM would not check."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from backend_plugin.host.model.accounting.ledger import Ledger
from backend_plugin.host.quantization.method import CheckpointMethod

_GROUP_INDICES = ("g_idx", "weight_g_idx")


class SideTensors:
    """Sets aside tensors such as `g_idx` while loading, and then checks them against the layers."""

    def __init__(self, model: nn.Module) -> None:
        configs = (layer.quant_config for layer in model.modules() if _is_quantized(layer))
        self._config: Any = next(configs, None)
        self._held: dict[str, Tensor] = {}

    def sift(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        if self._config is None:
            yield from weights
            return
        for name, tensor in weights:
            layer_name, _, kind = name.rpartition(".")
            if kind in (*_GROUP_INDICES, "weight_shape"):
                self._held[name] = tensor.cpu()
            if kind == "qzeros" and (word := self._config.fixed_zeros(layer_name)) is not None:
                yield name, torch.full(tensor.shape, word, dtype=torch.int32, device=tensor.device)
            elif kind not in _GROUP_INDICES:
                yield name, tensor

    def problems(self, ledger: Ledger) -> Iterator[str]:
        """Describes what is wrong, in the layers that this rank has loaded."""
        for target in ledger.targets:
            if _is_quantized(target.layer) and target.name.endswith(("weight", "weight_packed")):
                for source in {source for source, _ in target.origins}:
                    stem = source.name.rpartition(".")[0]
                    for kind in _GROUP_INDICES:
                        yield from self._order_problems(f"{stem}.{kind}", target.layer)
                    if target.name.endswith("weight_packed"):
                        shape = [source.stored_shape[0], target.layer.input_size]
                        yield from self._shape_problems(f"{stem}.weight_shape", shape)

    def _order_problems(self, name: str, layer: Any) -> Iterator[str]:
        """The tensor gives each input's group. Our kernels take groups of consecutive inputs."""
        groups, inputs = self._held.get(name), layer.input_size
        # compressed-tensors fills it with -1 where there is no order to record.
        if groups is None or (name.endswith("weight_g_idx") and bool((groups == -1).all())):
            return
        size = layer.quant_method.format.group_size or inputs
        if groups.shape != (inputs,):
            yield f"{name} has the shape {list(groups.shape)}, but the model expects [{inputs}]."
        elif bool((groups != torch.arange(inputs, device="cpu") // size).any()):
            yield (
                f"{name} does not put each {size} consecutive inputs in one group, as the config "
                "says. Checkpoints in activation order (desc_act, actorder) are not supported."
            )

    def _shape_problems(self, name: str, expected: list[int]) -> Iterator[str]:
        if name not in self._held:
            yield f"It lacks {name}."
        elif (found := self._held[name].tolist()) != expected:
            yield f"{name} gives the shape {found}, but the model expects {expected}."


def _is_quantized(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "quant_method", None), CheckpointMethod)
