"""Our configs for GPTQ, AWQ and AutoRound checkpoints.

Each subclasses vLLM's config, which knows which layers are quantized, and gives those layers our
method in place of vLLM's GPU kernels.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import (
    flatten_list,
    is_layer_gptq_quantized,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.quantization.auto_round_fields import (
    AWQ_PACKING,
    quantized_blocks,
    read_auto_round,
)
from backend_plugin.host.quantization.base import OnOurKernels, as_object
from backend_plugin.host.quantization.fields import (
    AUTO_ROUND_NAME,
    AWQ_NAMES,
    GPTQ_NAMES,
    ROUND_INSTEAD,
)
from backend_plugin.host.quantization.formats import Awq, Format, Gptq
from backend_plugin.host.quantization.gptq_fields import Scheme, Settings, read_awq, read_gptq
from backend_plugin.host.quantization.layer_names import LayerNames, runs_of


class WithLayerRules(OnOurKernels):
    """What GPTQ, AWQ and AutoRound share: settings, rules for layers, and a file of their own."""

    read: ClassVar[Callable[..., Settings]]
    settings: Settings
    given: dict[str, Any]
    lm_head_quantized: bool
    packed_modules_mapping: dict[str, list[str]]

    def read_checkpoint(self, side_files: list[str], model: str, revision: str | None) -> None:
        """Read the first side file that exists, and the layer names that the rules refer to.

        vLLM skips a side file such as quantize_config.json if config.json has the settings, but
        the tool that wrote the checkpoint may have recorded some of them only there.
        """
        for name in side_files:
            found = get_hf_file_to_dict(name, model, revision)
            if found is not None:
                self.settings = type(self).read(self.given, as_object(found, name))
                break
        self.names = LayerNames(get_safetensors_params_metadata(model, revision=revision))

    def format_for(self, scheme: Scheme) -> Format:
        bits, size, symmetric, is_reordered = scheme
        return Gptq(bits, size, self.settings.zeros_less_one, symmetric, reorders=is_reordered)

    def format_by_rules(self, name: str) -> Format | None:
        """The format of a layer that is not fused, or of one part of a layer that is."""
        scheme = next(iter(self.schemes_by_part(name).values()))
        return scheme and self.format_for(scheme)

    def fixed_zeros(self, layer_name: str) -> int | None:
        """With GPTQ's `sym`, the zero point is always the middle code. Some tools store that and
        others one less, whichever version they declare, so the stored values are ignored."""
        found = self.format_by_rules(self.names.in_vllm(layer_name))
        return found.middle_zeros if isinstance(found, Gptq) and found.symmetric else None

    def scheme_of(self, layer: nn.Module, prefix: str) -> Scheme | None:
        is_quantized_head = isinstance(layer, ParallelLMHead) and self.lm_head_quantized
        if not (isinstance(layer, LinearBase) or is_quantized_head):
            return None
        schemes = self.schemes_by_part(prefix)
        if len({x and (x.bits, x.group_size, x.reorders) for x in schemes.values()}) > 1:
            raise UnsupportedError(
                f"rules that store {', '.join(schemes)} in different ways",
                f"vLLM fuses those layers into one. {ROUND_INSTEAD}",
            )
        return next(iter(schemes.values()))

    def schemes_by_part(self, name: str) -> dict[str, Scheme | None]:
        """The scheme of each part of the layer that vLLM calls `name`, by its checkpoint name.

        `name` may be a fused layer such as qkv_proj, or one of its parts. The tools match rules
        with the checkpoint's names, so those come first. Rules that were written for vLLM may use
        the fused name, or vLLM's own name for the layer.
        """
        last = name.rpartition(".")[2]
        stem, families = name.removesuffix(last), self.packed_modules_mapping.items()
        fused, parts = next((x for x in families if last in (x[0], *x[1])), (last, [last]))
        in_vllm = [stem + part for part in parts]
        stored = [self.names.in_checkpoint(part) for part in in_vllm]
        stored_fused = self.names.in_checkpoint(stem + fused)
        if stored_fused == stem + fused and stored[0].endswith(parts[0]):
            stored_fused = stored[0].removesuffix(parts[0]) + fused
        namings = [stored, [stored_fused] * len(parts), in_vllm, [stem + fused] * len(parts)]
        if ".experts." in name:
            namings.append([name.partition(".experts.")[0] + ".experts"] * len(parts))
        found = self.settings.schemes(*namings)
        schemes = dict(zip(stored, found, strict=True))
        own = self.names.in_checkpoint(name)
        return {own: schemes[own]} if own in schemes else schemes


class GptqConfig(WithLayerRules, AutoGPTQConfig):
    read = read_gptq

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        settings = read_gptq(as_object(config, "quantization_config"))
        # vLLM would refuse zero points and parse the rules again, so it is told of neither.
        own = super().from_config(
            {
                **_basics(settings, config),
                "sym": True,
                "desc_act": False,
                "modules_in_block_to_quantize": config.get("modules_in_block_to_quantize"),
                "autoround_version": config.get("autoround_version") or "",
            }
        )
        own.settings, own.given, own.names = settings, config, LayerNames()
        return own

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.read_checkpoint(self.get_config_filenames(), model_name, revision)
        super().maybe_update_config(model_name, hf_config, revision)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.names.rename(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    def format_of(self, layer: nn.Module, prefix: str) -> Format | None:
        listed, fused = self.modules_in_block_to_quantize, self.packed_modules_mapping
        scheme = is_layer_gptq_quantized(prefix, listed, fused) and self.scheme_of(layer, prefix)
        return self.format_for(scheme) if scheme else None

    def projection_formats(self, prefix: str) -> Callable[[str], Format | None]:
        listed = set(flatten_list(self.modules_in_block_to_quantize or []))
        return lambda name: (
            None if listed and listed.isdisjoint(runs_of(name)) else self.format_by_rules(name)
        )


class AwqConfig(WithLayerRules, AutoAWQConfig):
    read = read_awq

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        settings = read_awq(as_object(config, "quantization_config"))
        skipped = config.get("modules_to_not_convert")
        own = super().from_config(
            {**_basics(settings, config), "zero_point": True, "modules_to_not_convert": skipped}
        )
        own.settings, own.given, own.names = settings, config, LayerNames()
        return own

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.read_checkpoint(self.get_config_filenames(), model_name, revision)
        super().maybe_update_config(model_name, hf_config, revision)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.names.rename(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    def format_of(self, layer: nn.Module, prefix: str) -> Format | None:
        skipped, fused = self.modules_to_not_convert, self.packed_modules_mapping
        if is_layer_skipped(prefix, skipped, fused, match_mode="substring"):
            return None
        scheme = self.scheme_of(layer, prefix)
        return scheme and self.format_for(scheme)

    def format_for(self, scheme: Scheme) -> Format:
        return Awq(scheme.bits, scheme.group_size)

    def projection_formats(self, prefix: str) -> Callable[[str], Format | None]:
        skipped = set(self.modules_to_not_convert or ())
        if any(name in f"{prefix}." for name in skipped):
            return lambda name: None
        # Whole parts of the name must match, because Mixtral's list has `gate` for its routers.
        return lambda name: (
            self.format_by_rules(name) if skipped.isdisjoint(runs_of(name)) else None
        )


class AutoRoundConfig(WithLayerRules, INCConfig):
    read = read_auto_round
    lm_head_quantized = True  # `format_of` decides that.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        settings = read_auto_round(as_object(config, "quantization_config"))
        own = cls(settings.default.bits, settings.default.group_size or -1)
        own.settings, own.given, own.names = settings, config, LayerNames()
        return own

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.read_checkpoint(self.get_config_filenames(), model_name, revision)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.names.rename(hf_to_vllm_mapper)

    def format_for(self, scheme: Scheme) -> Format:
        if self.given.get("packing_format") == AWQ_PACKING:
            return Awq(scheme.bits, scheme.group_size)
        return super().format_for(scheme)

    def format_of(self, layer: nn.Module, prefix: str) -> Format | None:
        # AutoRound skips some layers, such as narrow ones, without recording that in its config.
        parts = [self.names.in_vllm(name) for name in self.schemes_by_part(prefix)]
        if all(map(self.names.holds_floats, parts)):
            return None
        if not self.names.is_quantized(parts[0]):
            is_listed = self.names.in_checkpoint(prefix) in self.settings.named
            if not (is_listed or (isinstance(layer, LinearBase) and self._is_in_blocks(prefix))):
                return None
        scheme = self.scheme_of(layer, prefix)
        return scheme and self.format_for(scheme)

    def projection_formats(self, prefix: str) -> Callable[[str], Format | None]:
        is_quantized = self.names.experts_in(prefix) or self._is_in_blocks(prefix)
        return self.format_by_rules if is_quantized else lambda name: None

    def _is_in_blocks(self, prefix: str) -> bool:
        """The checkpoint's tensors tell what is quantized. This decides where they are unknown."""
        blocks = quantized_blocks(self.given)
        return not blocks or any(f"{block}." in prefix for block in blocks)


def _basics(settings: Settings, config: dict[str, Any]) -> dict[str, Any]:
    bits, group_size, *_ = settings.default
    return {"bits": bits, "group_size": group_size or -1, "lm_head": bool(config.get("lm_head"))}


@cache
def register_checkpoint_formats() -> None:
    for name in GPTQ_NAMES:
        register_quantization_config(name)(GptqConfig)
    for name in AWQ_NAMES:
        register_quantization_config(name)(AwqConfig)
    register_quantization_config(AUTO_ROUND_NAME)(AutoRoundConfig)
