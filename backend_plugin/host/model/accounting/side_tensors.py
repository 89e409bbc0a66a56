"""The tensors of a quantized checkpoint that describe a weight, and that vLLM would not check."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backend_plugin.host.layers.experts import checkpoint_experts_of
from backend_plugin.host.model.accounting.ledger import Ledger, Source, Target
from backend_plugin.host.quantization.experts import CheckpointExperts
from backend_plugin.host.quantization.formats import CompressedTensors, Format
from backend_plugin.host.quantization.method import CheckpointMethod

_GROUP_INDICES = ("g_idx", "weight_g_idx")
# These tell a GPU's kernels how to round activations and the KV cache. We keep those exact, or
# compute finer scales for them as we run.
_ROUNDING_HINTS = {
    *("activation_scale", "input_global_scale", "input_scale", "input_zero_point", "qscale_act"),
    *("kv_scale", "output_scale", "prob_output_scale", "prob_scale"),
    *(f"{part}_{kind}" for part in "qkv" for kind in ("scale", "zero_point")),
}


class _Matrix(NamedTuple):
    """What a layer expects of the checkpoint's layers that make up one of its matrices."""

    format: Format
    inputs: int
    sources: set[Source]


class SideTensors:
    """Sets aside tensors such as `g_idx` while loading, and then checks them against the layers."""

    def __init__(self, model: nn.Module) -> None:
        layers = (x for x in model.modules() if _is_quantized(x) and hasattr(x, "quant_config"))
        configs = (layer.quant_config for layer in layers)
        self._config: Any = next(configs, None)
        # A model may have a parameter of its own with such a name.
        self._parameters = [name for name, _ in model.named_parameters()]
        self._dropped = _ROUNDING_HINTS - {name.rpartition(".")[2] for name in self._parameters}
        self._held: dict[str, Tensor] = {}
        self._distinct: dict[tuple[torch.Size, bytes], Tensor] = {}
        self._problems: list[str] = []

    def sift(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        if self._config is None:
            yield from weights
            return
        for name, tensor in self._config.translate(weights, self._parameters):
            layer_name, _, kind = name.rpartition(".")
            if kind in (*_GROUP_INDICES, "weight_shape"):
                # A model with experts has tens of thousands of these, which are usually equal.
                values = tensor.cpu().int()
                key = values.shape, values.numpy().tobytes()
                self._held[name] = self._distinct.setdefault(key, values)
            if kind == "qzeros" and (word := self._config.fixed_zeros(layer_name)) is not None:
                yield name, torch.full(tensor.shape, word, dtype=torch.int32, device=tensor.device)
            elif kind not in _GROUP_INDICES and kind not in self._dropped:
                yield name, tensor

    def apply(self, ledger: Ledger) -> list[str]:
        """Gives this rank's layers the order of their inputs, and returns what is wrong."""
        for target in ledger.targets:
            if target.name.endswith(("weight", "weight_packed")):
                if experts := checkpoint_experts_of(target.layer):
                    self._apply_to_experts(target, experts)
                elif _is_quantized(target.layer):
                    self._apply_to_linear(target)
        return self._problems

    def _apply_to_linear(self, target: Target) -> None:
        method, inputs = target.layer.quant_method, target.layer.input_size
        sources = {source for source, _ in target.origins}
        method.order = self._order_of(_Matrix(method.format, inputs, sources))
        if target.name.endswith("weight_packed") and isinstance(method.format, CompressedTensors):
            for source in sources:
                name = f"{source.name.rpartition('.')[0]}.weight_shape"
                self._problems += self._shape_problems(name, [source.stored_shape[0], inputs])

    def _apply_to_experts(self, target: Target, experts: CheckpointExperts) -> None:
        for projection in (experts.up, experts.down):
            if any(target.tensor is tensor for tensor in projection.tensors.values()):
                inputs = projection.inputs if projection is experts.up else experts.whole_inner
                matrices = [_Matrix(projection.format, inputs, set()) for _ in range(experts.count)]
                for view, origin in target.writes.items():
                    if origin:
                        expert = (view.offset - target.whole.offset) // target.whole.strides[0]
                        matrices[expert].sources.add(origin[0])
                orders = [self._order_of(matrix) for matrix in matrices]
                if any(order is not None for order in orders):
                    plain = torch.arange(inputs, device="cpu")
                    stacked = torch.stack([plain if order is None else order for order in orders])
                    projection.orders = stacked.to(target.tensor.device)

    def _order_of(self, matrix: _Matrix) -> Tensor | None:
        """The matrix's inputs sorted by group, or None if they already are or there is a problem.

        A `g_idx` gives each input's group. Our kernels take groups of consecutive inputs.
        """
        size, found = matrix.format.group_size or matrix.inputs, {}
        plain = torch.arange(matrix.inputs, dtype=torch.int32, device="cpu") // size
        for stem in sorted(source.name.rpartition(".")[0] for source in matrix.sources):
            held = [name for kind in _GROUP_INDICES if self._has_groups(name := f"{stem}.{kind}")]
            if matrix.format.reorders and not held:
                self._problems.append(f"It lacks the g_idx of {stem}, whose inputs are reordered.")
            for name in held:
                if problem := _group_problem(self._held[name], plain, size, matrix.format.reorders):
                    self._problems.append(f"{name} {problem}")
                else:
                    found[name] = self._held[name]
        if not found:
            return None
        (first_name, first), *others = found.items()
        self._problems += [
            f"{first_name} and {name} differ, but those layers are fused and share their inputs."
            for name, other in others
            if not torch.equal(first, other)
        ]
        return None if torch.equal(first, plain) else first.argsort(stable=True)

    def _has_groups(self, name: str) -> bool:
        # compressed-tensors fills the tensor with -1 where there is no order to record.
        groups = self._held.get(name)
        return groups is not None and not (name.endswith("weight_g_idx") and (groups == -1).all())

    def _shape_problems(self, name: str, expected: list[int]) -> Iterator[str]:
        if name not in self._held:
            yield f"It lacks {name}."
        elif (found := self._held[name].tolist()) != expected:
            yield f"{name} gives the shape {found}, but the model expects {expected}."


def _group_problem(groups: Tensor, plain: Tensor, size: int, may_reorder: bool) -> str | None:
    if groups.shape != plain.shape:
        return f"has the shape {list(groups.shape)}, but the model expects {list(plain.shape)}."
    if not may_reorder and not torch.equal(groups, plain):
        return (
            f"does not put each {size} consecutive inputs in one group, although the config does "
            "not ask for activation order (desc_act, actorder)."
        )
    if may_reorder and not torch.equal(groups.sort().values, plain):
        return f"does not put {size} inputs in each group."
    return None


def _is_quantized(layer: nn.Module) -> bool:
    is_linear = isinstance(getattr(layer, "quant_method", None), CheckpointMethod)
    return is_linear or checkpoint_experts_of(layer) is not None
