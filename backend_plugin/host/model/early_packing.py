"""Packs a layer as soon as its tensors have arrived, if the device's form is the smaller one.

vLLM allocates every parameter before it reads any, but a page takes memory only once it is written.
So a model that is rounded while it loads never has more than a few layers in floats.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from tqdm import tqdm
from vllm.config import LoadConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.weight_utils import enable_tqdm

from backend_plugin.core.ops import Ops
from backend_plugin.host.layers.experts import checkpoint_experts_of
from backend_plugin.host.layers.linear import is_rounded, prepare_linear_layer, release
from backend_plugin.host.model.accounting.ledger import Ledger, Target
from backend_plugin.host.quantization.on_load import bits_on_load
from backend_plugin.system.load_pages import return_freed_memory

# These formats fill the parameters without passing the tensors through the model.
_UNWATCHED_FORMATS = ("sharded_state", "runai_streamer_sharded")
# Latent attention and vLLM's classifiers read these layers' floats once everything has loaded.
_READ_AFTER_LOADING = ("kv_b_proj", "score")


def layers_packed_early(model: nn.Module, load_config: LoadConfig) -> list[nn.Module]:
    if load_config.load_format in _UNWATCHED_FORMATS:
        return []
    return [
        layer
        for name, layer in model.named_modules()
        if name.rpartition(".")[2] not in _READ_AFTER_LOADING and _can_pack_early(layer)
    ]


def _can_pack_early(layer: nn.Module) -> bool:
    if experts := checkpoint_experts_of(layer):
        # The order of the inputs is known only after the whole checkpoint has been read.
        return not (experts.up.format.reorders or experts.down.format.reorders)
    if isinstance(layer, RoutedExperts):
        return bits_on_load(layer) is not None
    return isinstance(layer, LinearBase) and is_rounded(layer)


def weights_of(layer: nn.Module) -> list[nn.Parameter]:
    """The parameters that packing replaces."""
    if experts := checkpoint_experts_of(layer):
        return experts.parameters()
    names = ("w13_weight", "w2_weight") if isinstance(layer, RoutedExperts) else ("weight",)
    return [layer.get_parameter(name) for name in names]


class EarlyPacking:
    """A layer that this misses, such as one that lacks a tensor, is packed after loading."""

    def __init__(self, model: nn.Module, ops: Ops, load_config: LoadConfig) -> None:
        self._layers, self._ops = layers_packed_early(model, load_config), ops
        self._shows_progress = bool(self._layers) and enable_tqdm(load_config.use_tqdm_on_load)

    def while_reading(
        self, weights: Iterable[tuple[str, Tensor]], ledger: Ledger
    ) -> Iterator[tuple[str, Tensor]]:
        """Passes the tensors on. When the model asks for the next, it has loaded the last one."""
        targets = {id(target.tensor): target for target in ledger.targets}
        waiting: dict[nn.Module, list[Target]] = {
            layer: [targets[id(x)] for x in _needed_by(layer) if id(x) in targets]
            for layer in self._layers
        }
        with self._packing() as pack:
            for named_tensor in weights:
                yield named_tensor
                for layer in ledger.take_written_layers():
                    if layer in waiting and all(x.is_read for x in waiting[layer]):
                        del waiting[layer]
                        pack(layer)

    def fill_one_by_one(self, fill: Callable[[nn.Module], None]) -> None:
        """`fill` is vLLM's dummy loader, whose values do not depend on the order of the layers."""
        with self._packing() as pack:
            for layer in self._layers:
                fill(layer)
                pack(layer)
        self.finish()

    def finish(self) -> None:
        """Call this when the model's own loading code can no longer run."""
        for layer in self._layers:
            for weight in weights_of(layer):
                if not any(weight.stride()):
                    release(weight)

    @contextmanager
    def _packing(self) -> Iterator[Callable[[nn.Module], None]]:
        def pack(layer: nn.Module) -> None:
            shapes = [weight.shape for weight in weights_of(layer)]
            if isinstance(layer, LinearBase):
                prepare_linear_layer(layer, self._ops)
            elif isinstance(layer, RoutedExperts):
                layer.quant_method.process_weights_after_loading(layer)
            for weight, shape in zip(weights_of(layer), shapes, strict=True):
                weight.data = _stand_in(weight, shape)
            return_freed_memory()
            progress.update()

        with tqdm(
            total=len(self._layers),
            desc="Packing quantized layers",
            disable=not self._shows_progress,
            # vLLM's bar for the checkpoint's files also ends each update with a newline.
            bar_format="{desc}: {percentage:3.0f}% | {n_fmt}/{total_fmt} [{elapsed}<{remaining}]\n",
            mininterval=2,
            position=0,
        ) as progress:
            yield pack


def _needed_by(layer: nn.Module) -> list[nn.Parameter]:
    biases = ("bias", "w13_bias", "w2_bias")
    own = layer.named_parameters(recurse=False)
    return [*weights_of(layer), *(tensor for name, tensor in own if name in biases)]


def _stand_in(weight: Tensor, shape: torch.Size) -> Tensor:
    """Takes no memory, and keeps a model from using a packed layer's old weight unnoticed.

    torch refuses to write to an expanded tensor, and whatever is computed from it is NaN.
    """
    return weight.new_full((), torch.nan if weight.is_floating_point() else 0).expand(shape)
