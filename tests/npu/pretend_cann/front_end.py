"""Wraps each of torch_npu's ops, so that its result is computed after the real one has run."""

import threading
import warnings
from functools import partial

import torch

from tests.npu.pretend_cann import runtime
from tests.npu.pretend_cann.kernels import KERNELS

_KEY = "PrivateUse1"
# These allocate or describe memory, and compute nothing.
_NO_KERNEL = {
    "_pin_memory", "_unsafe_view", "empty", "empty_like", "empty_strided", "empty_with_format",
    "get_npu_format", "is_pinned", "is_set_to", "new_empty", "new_empty_strided", "record_stream",
    "resize_", "resize_as_", "set_", "as_strided_", "squeeze_", "unsqueeze_", "transpose_", "t_",
    "_has_compatible_shallow_copy_type", "_weak_ref_tensor", "_copy_from", "_copy_from_and_resize",
}  # fmt: skip
# The front end reads these ops' results, or their sizes, back from the chip.
_READ_BACK = {
    "_local_scalar_dense", "_unique", "_unique2", "bincount", "equal", "masked_select", "nonzero",
    "unique_consecutive", "unique_dim",
}  # fmt: skip
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}

_thread, _libraries = threading.local(), []


def install():
    for namespace in ("aten", "npu", "atb"):
        _libraries.append(library := torch.library.Library(namespace, "IMPL"))
        for op in _ops_with_kernels(namespace):
            wrapped = partial(_run, op, torch.library.get_kernel(op, _KEY))
            with warnings.catch_warnings(action="ignore"):  # torch notes each override
                library.impl(op, wrapped, _KEY, with_keyset=True, allow_override=True)


def _ops_with_kernels(namespace):
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key(_KEY):
        own, _, name = qualified.partition("::")
        name, _, overload = name.partition(".")
        if own != namespace or name in _NO_KERNEL:
            continue
        # torch_npu also registers kernels under names that have no schema.
        overloads = getattr(getattr(torch.ops, namespace), name, None)
        if op := getattr(overloads, overload or "default", None):
            aliases = [result.alias_info for result in op._schema.returns]
            if not any(alias and not alias.is_write for alias in aliases):
                yield op


def _run(op, front_end, keys, *args, **kwargs):
    call = partial(front_end.call_boxed, keys, *_with_wrapped_numbers(op, args), **kwargs)
    if getattr(_thread, "is_in_front_end", False):
        return call()
    name, chips = op._opname, set()
    host_args, host_kwargs = _to_host(args, chips), _to_host(kwargs, chips)
    if len(chips) > 1:
        raise RuntimeError(f"{op} has tensors of the chips {sorted(chips)}.")
    if name in _READ_BACK or (name in _INDEXING and _has_mask(args[1])) or _repeats(op, kwargs):
        runtime.wait()
        runtime.LIBRARY.pretend_launch()
        result = op(*host_args, **host_kwargs)
        return args[0] if name.endswith("_") else _to_chip(result, torch.device("npu", *chips))
    if op.namespace == "atb":  # their front end needs the NNAL package
        runtime.LIBRARY.pretend_launch()
        _require_atb_places(op, args)
        runtime.submit(partial(KERNELS.call, name, *host_args, **host_kwargs))
        return None

    waits = runtime.totals()[1]
    result = _rehearse(call)
    if any(argument.is_out for argument in op._schema.arguments):  # it may have been resized
        host_kwargs = _to_host(kwargs, chips)
    if name in ("copy_", "_to_copy") and result.is_cpu and runtime.totals()[1] == waits:
        runtime.download_later(result, host_args[name == "copy_"])
        return result
    compute = op if op.namespace == "aten" else partial(KERNELS.call, name)
    is_in_place = any(returned.alias_info for returned in op._schema.returns)
    outputs = None if is_in_place else _to_host(result, chips)
    runtime.submit(partial(_compute, compute, host_args, host_kwargs, outputs))
    return result


def _with_wrapped_numbers(op, args):
    """In `x + 1`, the dispatcher has made a tensor of the 1. Python is given the number again."""
    for declared, value in zip(op._schema.arguments, args, strict=False):
        if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType):
            other = next(x for x in args if isinstance(x, torch.Tensor))
            value = torch.tensor(value, dtype=torch.result_type(other, value), device="cpu")
        yield value


def _rehearse(call):
    _thread.is_in_front_end = True
    runtime.LIBRARY.pretend_rehearse(True)
    try:
        return call()
    finally:
        runtime.LIBRARY.pretend_rehearse(False)
        _thread.is_in_front_end = False


def _compute(compute, args, kwargs, outputs):
    with torch.no_grad():
        _store(compute(*args, **kwargs), outputs)


def _store(results, outputs):
    """A kernel returns None for an output that the vendor leaves unspecified."""
    if isinstance(outputs, list | tuple):
        for result, output in zip(results, outputs, strict=True):
            _store(result, output)
    elif isinstance(outputs, torch.Tensor) and results is not None and outputs.numel():
        assert outputs.numel() == results.numel(), (outputs.shape, results.shape)
        outputs.copy_(results.reshape(outputs.shape))


def _has_mask(indices):
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _repeats(op, kwargs):
    """Whether the size of the result is the sum of a tensor."""
    by_tensor = op._opname == "repeat_interleave" and "Tensor" in op._overloadname
    return by_tensor and kwargs.get("output_size") is None


def _to_host(value, chips):
    if isinstance(value, torch.Tensor):
        if value.is_cpu:
            return value
        chips.add(value.device.index)
        return runtime.on_host(value)
    if isinstance(value, list | tuple):
        return [_to_host(item, chips) for item in value]
    if isinstance(value, dict):
        return {name: _to_host(item, chips) for name, item in value.items()}
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _to_chip(value, device):
    if isinstance(value, tuple):
        return tuple(_to_chip(item, device) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    result = torch.empty(value.shape, dtype=value.dtype, device=device)
    runtime.on_host(result).copy_(value)
    return result


def _require_atb_places(op, args):
    for declared, value in zip(op._schema.arguments, args, strict=False):
        is_length = declared.name in ("context_lens", "seq_len")
        if isinstance(value, torch.Tensor) and value.is_cpu != is_length:
            raise RuntimeError(f"{op} takes only lengths in CPU memory, and got {declared.name}.")
