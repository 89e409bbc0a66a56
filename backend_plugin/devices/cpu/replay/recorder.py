"""Watches one ordinary forward pass, and notes each op and where its tensors live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from backend_plugin.devices.cpu.python_ops import call_cpu_kernel, is_python_op

OUR_NAMESPACE = "backend_plugin"
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}
# These hand values to Python without calling an op.
_SILENT_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
# A recording serves metadata of any shape, so the model's Python must not depend on that shape.
_SHAPE_READS = {
    Tensor.shape.__get__,  # type: ignore[attr-defined]
    Tensor.size,
    Tensor.numel,
    Tensor.stride,
    Tensor.__len__,
    torch.numel,
}


class PerToken(NamedTuple):
    """A number that grows with a pass's tokens. Only a generalised recording has any."""

    base: int
    slope: int


Count = int | PerToken


class Temporary(NamedTuple):
    """A view of memory that the pass allocates, or of one of its inputs."""

    buffer: int
    offset: Count  # in elements
    shape: tuple[Count, ...]
    strides: tuple[Count, ...]
    dtype: torch.dtype


class MetadataTensor(NamedTuple):
    """A tensor of the attention metadata. Each step has new ones, which may have any shape."""

    number: int


@dataclass
class Call:
    """One recorded op. Real tensors among its arguments, such as weights, outlive the pass."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Temporary | None]  # those that the op allocates
    buffers: set[int]  # all that it touches


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    buffer_bytes: list[Count] = field(default_factory=list)
    inputs: list[Temporary] = field(default_factory=list)
    output: Any = None
    output_buffers: set[int] = field(default_factory=set)
    obstacle: str | None = None  # why it cannot be replayed


def record(
    forward: Callable[[Sequence[Tensor]], Any],
    inputs: Sequence[Tensor],
    metadata: Sequence[Tensor],
    *,
    dry: bool = False,
) -> tuple[Any, Recording]:
    """Runs and records a pass. Its output is valid even if the recording cannot be replayed.

    A `dry` pass leaves out our ops, and any op that writes to a tensor from outside the pass. It
    costs little at any size and changes no cache, and its output is meaningless.
    """
    recorder = _Recorder(metadata, dry)
    recording = recorder.recording
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
    recording.inputs = [recorder.adopt(tensor) for tensor in inputs]
    with _SilentReads(recording, metadata), recorder:
        output = forward(inputs)
    recording.output = recorder.refer(output, recording.output_buffers)
    if not all(isinstance(leaf, Tensor) for leaf in leaves(output)):
        recording.obstacle = "it returns more than tensors"
    return output, recording


def leaves(value: Any) -> list[Any]:
    if type(value) in (Temporary, MetadataTensor, PerToken) or not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in leaves(item)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item) for item in value])
    return function(value)


class _SilentReads(TorchFunctionMode):
    def __init__(self, recording: Recording, metadata: Sequence[Tensor]) -> None:
        self._recording, self._metadata_ids = recording, set(map(id, metadata))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SILENT_READS:
            self._recording.obstacle = f"it reads a tensor with {func.__name__}"
        elif func in _SHAPE_READS and id(args[0]) in self._metadata_ids:
            self._recording.obstacle = "it reads the shape of a tensor in the attention metadata"
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, metadata: Sequence[Tensor], dry: bool) -> None:
        super().__init__()
        self.recording, self._dry = Recording(), dry
        self._metadata_numbers = {id(tensor): number for number, tensor in enumerate(metadata)}
        self._metadata_storages = set(map(_storage, metadata))
        self._buffers: dict[StorageWeakRef, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keeps torch from importing its compiler at the first op, which takes seconds."""
        return False

    def adopt(self, tensor: Tensor) -> Temporary:
        """Registers a newly allocated tensor's storage as a buffer."""
        buffer = self._buffers[_storage(tensor)] = len(self.recording.buffer_bytes)
        self.recording.buffer_bytes.append(tensor.untyped_storage().nbytes())
        return _view_of(buffer, tensor)

    def refer(self, value: Any, buffers: set[int]) -> Any:
        """Replaces each tensor in `value` with a reference, and adds its buffer to `buffers`."""

        def refer_to(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if (number := self._metadata_numbers.get(id(leaf))) is not None:
                return MetadataTensor(number)
            if (buffer := self._buffers.get(_storage(leaf))) is None:
                return leaf.data  # keeps today's memory and shape, whatever becomes of `leaf`
            buffers.add(buffer)
            return _view_of(buffer, leaf)

        return map_leaves(refer_to, value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recording = kwargs or {}, self.recording
        if op is torch.ops.aten.tensor_split.tensor_indices_or_sections:  # reads without an op
            recording.obstacle = f"it calls {op}"
        if recording.obstacle and not self._dry:
            return op(*args, **kwargs)
        if op.namespace == OUR_NAMESPACE:
            self._note(op, args, kwargs)
            return None if self._dry else op(*args, **kwargs)
        if is_python_op(op) or _is_composite(op):
            with self:
                return call_cpu_kernel(op, args, kwargs)
        if op is torch.ops.aten.lift_fresh.default:  # a literal, which the pass may overwrite
            op = torch.ops.aten.clone.default
        return self._run_torch_op(op, args, kwargs)

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        buffers = set[int]()
        named = {name: self.refer(value, buffers) for name, value in kwargs.items()}
        call = Call(op, self.refer(args, buffers), named, [], buffers)
        self.recording.calls.append(call)
        return call

    def _run_torch_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [leaf for leaf in leaves([args, [*kwargs.values()]]) if isinstance(leaf, Tensor)]
        storages = set(map(_storage, given))
        if op.namespace != "aten" or _is_unrepeatable(op, given):
            self.recording.obstacle = f"it calls {op}"
        elif storages & self._metadata_storages:
            self.recording.obstacle = f"it calls {op} on the attention metadata"
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        result = self._run_dry(op, args, kwargs) if self._dry else op(*args, **kwargs)
        outputs = leaves(result)
        if not all(output is None or isinstance(output, Tensor) for output in outputs):
            self.recording.obstacle = f"it calls {op}"
            return result
        results = [
            None if output is None or _storage(output) in storages else self.adopt(output)
            for output in outputs
        ]
        computes = op._schema.is_mutable or any(results)
        if computes and op.overloadpacket.__name__ not in _ALLOCATIONS:
            call = self._note(op, args, kwargs)
            call.results = results
            call.buffers.update(fresh.buffer for fresh in results if fresh)
        return result

    def _run_dry(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema = op._schema.arguments
        given = dict(zip((one.name for one in schema), args, strict=False)) | kwargs
        written = [given[one.name] for one in schema if one.is_write and one.name in given]
        if any(_storage(tensor) not in self._buffers for tensor in leaves(written)):
            return written[0] if len(written) == 1 else tuple(written)
        result = op(*args, **kwargs)
        if op.overloadpacket.__name__ in _ALLOCATIONS and not result.is_floating_point():
            result.zero_()  # torch may use it as indices, which the op that was left out would fill
        return result


@cache
def _is_composite(op: Any) -> bool:
    """Whether torch builds the op from others. Only those show if it views, copies or reads."""
    has_kernel = op.has_kernel_for_dispatch_key
    keys = torch.DispatchKey
    return has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU)


def _is_unrepeatable(op: Any, tensors: Sequence[Tensor]) -> bool:
    if op is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
    return not _UNREPEATABLE.isdisjoint(op.tags)


def _storage(tensor: Tensor) -> StorageWeakRef:
    """Identifies a storage without keeping it alive. An address could be reused by another."""
    return StorageWeakRef(tensor.untyped_storage())


def _view_of(buffer: int, tensor: Tensor) -> Temporary:
    offset = int(tensor.storage_offset())
    return Temporary(buffer, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)
