"""In the front end, refuses a request whose processor options the engine could not serve."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

from vllm.exceptions import VLLMValidationError
from vllm.multimodal.cache import BaseMultiModalProcessorCache
from vllm.multimodal.encoder_budget import get_mm_max_toks_per_item
from vllm.multimodal.processing import BaseMultiModalProcessor
from vllm.utils.jsontree import json_iter_leaves

from backend_plugin.core.processor_options import Settings, option_problems

_PROCESSOR_PARTS = ("image_processor", "video_processor", "feature_extractor")


def check_options(
    processor: BaseMultiModalProcessor, media: Mapping[str, Any], options: Settings
) -> None:
    """Refuses options that are unknown or too costly. `media` is the `multi_modal_data`."""
    sizes = (getattr(x, "width", 0) * getattr(x, "height", 0) for x in json_iter_leaves(media))
    config = processor.info.ctx.model_config.multimodal_config
    if problems := option_problems(
        options, _own_settings(processor), max(sizes, default=0), config.mm_device_do_normalize
    ):
        refuse_options(" ".join(problems))


def check_item_sizes(
    processor: BaseMultiModalProcessor,
    sent: BaseMultiModalProcessorCache | None,
    processed: Mapping[str, Any],
) -> None:
    """Refuses an item larger than the server's own options give, since memory is sized for those.

    `sent` is vLLM's record of the items that it has sent to the engine.
    """
    for modality, places in processed["mm_placeholders"].items():
        tokens = max((place.get_num_embeds() for place in places), default=0)
        if tokens > (limit := _most_tokens(processor).get(modality, tokens)):
            # The engine will never get these items, so the next request must bring their pixels.
            if sent is not None:
                for digest in json_iter_leaves(processed["mm_hashes"]):
                    sent.invalidate(digest)
            refuse_options(
                f"They make one {modality} {tokens} tokens long, but memory is set aside for "
                f"{limit}. The server's --mm-processor-kwargs can raise that."
            )


def refuse_options(reason: str) -> NoReturn:
    raise VLLMValidationError(
        f"These mm_processor_kwargs cannot be used. {reason}", parameter="mm_processor_kwargs"
    )


@cache
def _own_settings(processor: BaseMultiModalProcessor) -> list[Settings]:
    whole = processor.info.get_hf_processor()
    parts = [whole, *(getattr(whole, name, None) for name in _PROCESSOR_PARTS)]
    configured = processor.info.ctx.model_config.multimodal_config.mm_processor_kwargs
    return [configured or {}, *(getattr(part, "__dict__", {}) for part in parts)]


@cache
def _most_tokens(processor: BaseMultiModalProcessor) -> Mapping[str, int]:
    allowed = [name for name, count in processor.info.allowed_mm_limits.items() if count > 0]
    return get_mm_max_toks_per_item(processor, dict.fromkeys(allowed, 1), None)
