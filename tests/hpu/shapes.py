"""Watches every op that would run on the card, with no help from the plugin's own bookkeeping."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_CARD, _HOST = torch.device("cpu:0"), torch.device("cpu")


class DeviceOps(TorchDispatchMode):
    """Collects each distinct op: its name, its scalars and its tensors' shapes, strides and dtypes.

    The stand-in's tensors are all in host memory. So a tensor counts as the card's unless it was
    seen to be made on the host, or copied there, and an op counts if it touches one of the card's.
    """

    def __init__(self):
        super().__init__()
        self.seen, self.embedded_tokens = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, tensors = kwargs or {}, []
        signature = (op, _describe((*args, *kwargs.items()), tensors))
        out = op(*args, **kwargs)
        targets = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.device)]
        on_card = _CARD in targets or (
            op is not torch.ops.aten.lift_fresh.default
            and not all(hasattr(x.untyped_storage(), "on_host") for x in tensors)
        )
        if on_card:
            self.seen.add(signature)
            if op is torch.ops.aten.embedding.default:
                self.embedded_tokens += len(out)
        copied_back = (
            op.overloadpacket is torch.ops.aten.to and _HOST in targets and out is not args[0]
        )
        if not on_card or copied_back:
            results = []
            _describe((out,), results)
            for x in results:
                x.untyped_storage().on_host = True
        return out


def _describe(values, tensors):
    described = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            value = (value.shape, value.stride(), value.dtype)
        elif isinstance(value, list | tuple):
            value = _describe(value, tensors)
        elif isinstance(value, float):
            value = repr(value)  # NaN does not equal itself
        described.append(value)
    return tuple(described)
