"""Records what a model's loader reads from each checkpoint tensor and writes to each parameter.

vLLM's models load weights in hundreds of ways, but all of them end in torch ops on views of the
two sides. Watching those ops needs no knowledge of a model, and never looks at a tensor's values.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

Shape = tuple[int, ...]

_ATEN = torch.ops.aten


class View(NamedTuple):
    """The part of a storage that a tensor covers. Offset and strides count bytes."""

    offset: int
    shape: Shape
    strides: Shape
    nbytes: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        size = tensor.element_size()
        strides = tuple(stride * size for stride in tensor.stride())
        return cls(int(tensor.storage_offset()) * size, tuple(tensor.shape), strides, tensor.nbytes)

    @property
    def last_offset(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((size - 1) * stride for size, stride in steps)


@dataclass(frozen=True)
class Source:
    """A tensor of the checkpoint, or a converted or rearranged copy that a loader made of it."""

    name: str
    stored_shape: Shape
    whole: View
    copied_from: "tuple[Source, View] | None" = None

    def traced_back(self, piece: View) -> "tuple[Source, View]":
        """If `piece` is a plain copy, returns the checkpoint's view that it was copied from."""
        if self.copied_from and piece == self.whole and self.copied_from[1].shape == piece.shape:
            return self.copied_from[0].traced_back(self.copied_from[1])
        return self, piece


@dataclass
class Target:
    """A parameter or buffer of the model."""

    name: str
    layer: Any
    tensor: Tensor
    whole: View
    # Each view that was written, with the view of the checkpoint that it came from, if any.
    writes: dict[View, tuple[Source, View] | None] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return sum(view.nbytes for view in self.writes) >= self.whole.nbytes

    @property
    def is_read(self) -> bool:
        """Whether the checkpoint itself has filled it. A constant may yet be overwritten."""
        read = (view.nbytes for view, origin in self.writes.items() if origin)
        return sum(read) >= self.whole.nbytes

    @property
    def origins(self) -> list[tuple[Source, View]]:
        return [origin[0].traced_back(origin[1]) for origin in self.writes.values() if origin]


class Ledger(TorchDispatchMode):
    """Enter it while the model loads, and pass the checkpoint's tensors through `watch`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.targets: list[Target] = []
        self.reads: dict[Source, set[View]] = {}
        self.latest = ""  # the name of the tensor that is being loaded
        self._written_layers: set[nn.Module] = set()
        # The keys are storages. They are weak so that a tensor is freed once it has been loaded.
        self._sources: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()
        self._targets: WeakKeyDictionary[Any, list[Target]] = WeakKeyDictionary()
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.numel() and not tensor.is_meta:
                layer = model.get_submodule(name.rpartition(".")[0])
                self.targets.append(target := Target(name, layer, tensor, View.of(tensor)))
                self._targets.setdefault(tensor.untyped_storage(), []).append(target)

    def watch(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Registers each tensor as it passes. No two of them may share a storage."""
        for name, weight in weights:
            whole = View.of(weight)
            self._sources[weight.untyped_storage()] = Source(name, whole.shape, whole)
            self.latest = name
            yield name, weight

    def take_written_layers(self) -> set[nn.Module]:
        """Returns the layers whose parameters were written since the last call."""
        layers, self._written_layers = self._written_layers, set()
        return layers

    def source_of(self, tensor: Tensor) -> Source | None:
        return self._sources.get(tensor.untyped_storage())

    def targets_of(self, tensor: Tensor) -> list[Target]:
        """Returns the parameters that `tensor` overlaps. Several may share one storage."""
        view = View.of(tensor)
        return [
            target
            for target in self._targets.get(tensor.untyped_storage(), ())
            if target.whole.offset <= view.last_offset and view.offset <= target.whole.last_offset
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is _ATEN.copy_ and self._is_watched(args[1]):
            _refuse_lossy_copy(args[0], args[1])
        result = func(*args, **kwargs or {})
        outputs = _tensors_in([result])
        # An op whose output shares its input's storage only made a view, and has read nothing.
        aliased = [output.untyped_storage() for output in outputs]
        origin = None
        for given in _tensors_in(args):
            source = self.source_of(given)
            if source and not any(given.untyped_storage() is storage for storage in aliased):
                origin = source, View.of(given)
                self.reads.setdefault(source, set()).add(origin[1])
        if origin or _writes_a_constant(func, args):
            for output in outputs:
                self._note_output(output, origin)
        return result

    def _is_watched(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self.source_of(value) is not None

    def _note_output(self, output: Tensor, origin: tuple[Source, View] | None) -> None:
        view, targets = View.of(output), self.targets_of(output)
        for target in targets:
            target.writes[view] = origin or target.writes.get(view)
            self._written_layers.add(target.layer)
        if origin and not targets and view.nbytes == output.untyped_storage().nbytes():
            copy = Source(origin[0].name, origin[0].stored_shape, view, origin)
            self._sources.setdefault(output.untyped_storage(), copy)


def _writes_a_constant(func: Any, args: Any) -> bool:
    """Whether the op writes a constant, such as a vocabulary's padding. That counts as loaded."""
    if func.overloadpacket is _ATEN.fill_:
        # vLLM puts this in place of the attention sinks that a checkpoint lacks.
        return not (isinstance(args[1], float) and args[1] == -torch.inf)
    return func.overloadpacket in (_ATEN.copy_, _ATEN.zero_)


def _refuse_lossy_copy(written: Tensor, given: Tensor) -> None:
    """torch would repeat a tensor that is too small, and would convert quantized codes."""
    found, expected = ([size for size in x.shape if size != 1] for x in (given, written))
    if given.dim() and found != expected:
        raise RuntimeError(f"a part of shape {found} cannot fill one of {expected}")
    is_other_kind = given.is_floating_point() != written.is_floating_point()
    holds_codes = written.element_size() == 1 and written.dtype != torch.bool
    if given.dim() > 1 and (is_other_kind or (holds_codes and given.dtype != written.dtype)):
        raise RuntimeError(f"it holds {given.dtype}, where the model expects {written.dtype}")


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """An op's arguments and results are tensors, lists of tensors and other things."""
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for items in lists for item in items if isinstance(item, Tensor)]
