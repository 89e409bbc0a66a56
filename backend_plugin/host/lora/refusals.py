"""The uses of --enable-lora that are refused at start-up."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from backend_plugin.compat.probes import has_symbol
from backend_plugin.core.device import Device

_LINEAR_ONLY = "Leave it out: adapters apply to the linear layers of the language model."


def lora_problems(config: VllmConfig, device: Device) -> Iterator[tuple[str, str]]:
    lora, model = config.lora_config, config.model_config
    if lora is None:
        return
    if model.is_encoder_decoder:
        yield (
            "LoRA (--enable-lora) on an encoder-decoder model, such as Whisper",
            "Merge the adapter into the model.",
        )
    # vLLM turns the flag's text into a dtype only after some of the calls to this function.
    if _name(lora.lora_dtype) not in ("auto", _name(model.dtype)):
        yield (
            f"--lora-dtype {_name(lora.lora_dtype)} with a model in {_name(model.dtype)}",
            "Leave it out: adapters are converted to the model's dtype.",
        )
    if lora.fully_sharded_loras:
        yield "--fully-sharded-loras", "Leave it out: each adapter is sharded as its layer is."
    if lora.default_mm_loras:
        yield "--default-mm-loras", "Name the adapter in each request."
    if lora.enable_tower_connector_lora:
        yield "--enable-tower-connector-lora", _LINEAR_ONLY
    if has_symbol("vllm.config.lora:LoRAConfig.enable_embedding_modules") and (
        lora.enable_embedding_modules
    ):
        yield "--enable-lora-embedding-modules", _LINEAR_ONLY
    if lora.max_lora_cls_labels is not None:
        yield "--max-lora-cls-labels", _LINEAR_ONLY


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
