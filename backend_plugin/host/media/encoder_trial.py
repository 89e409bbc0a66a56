"""Learns about a model's image encoder from one small image, at start-up.

vLLM's own workers encode the largest image that the model takes, which on a CPU can take minutes.
"""

from dataclasses import dataclass

import torch
from PIL import Image
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.processing import BaseMultiModalProcessor

from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import warn_once
from backend_plugin.host.media.encoder import MediaEncoder, UnusableItemError
from backend_plugin.host.media.whole_images import require_room_for_item, sees_whole_images

_TRIAL_SIZE = (224, 224)
# With these on, a processor enlarges even a small image and cuts it into many tiles.
_TILING_OPTIONS = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")
# What most encoders have, for a model that does not say.
_USUAL_PATCH_SIDE = 14
_USUAL_PATCHES_PER_TOKEN = 4


@dataclass(frozen=True)
class EncoderLimits:
    cached_tokens: int  # the most embeddings that the scheduler lets a worker keep
    most_patches: int  # in the largest item
    most_pixel_bytes: int
    trial_image: MultiModalFeatureSpec | None  # None if the model takes no images


# Building a processor is slow, so the latest engine's result is kept, under its instance id.
_LATEST_LIMITS: dict[str, EncoderLimits | None] = {}


def encoder_limits(config: VllmConfig) -> EncoderLimits | None:
    """Returns None for a model that takes only text."""
    if config.instance_id not in _LATEST_LIMITS:
        _LATEST_LIMITS.clear()
        _LATEST_LIMITS[config.instance_id] = _measure_limits(config)
    return _LATEST_LIMITS[config.instance_id]


@torch.inference_mode()
def warm_up_encoder(config: VllmConfig, model: SupportsMultiModal, device: torch.device) -> None:
    limits = encoder_limits(config)
    if (
        not (limits and limits.trial_image)
        or config.model_config.multimodal_config.skip_mm_profiling
    ):
        return
    try:
        MediaEncoder(model, device).encode(limits.trial_image)
    except UnusableItemError as error:
        if config.load_config.load_format != "dummy":  # whose random weights may overflow
            raise PluginError(
                f"{config.model_config.architecture} cannot take images here: a trial image "
                f"{error}. To serve text alone, add --language-model-only."
            ) from error


def _measure_limits(config: VllmConfig) -> EncoderLimits | None:
    if not config.model_config.supports_multimodal_inputs:
        return None
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    if not (most_tokens := max(budget.mm_max_toks_per_item.values(), default=0)):
        return None
    if sees_whole_images(config.model_config):
        require_room_for_item(config, most_tokens)
    vision = getattr(config.model_config.hf_config, "vision_config", None)
    side, frames = (getattr(vision, name, None) for name in ("patch_size", "temporal_patch_size"))
    side = side if isinstance(side, int) else _USUAL_PATCH_SIDE
    patch_values = 3 * side * side * (frames if isinstance(frames, int) else 1)

    patches_per_token: float = _USUAL_PATCHES_PER_TOKEN
    trial = _trial_image(budget.processor) if "image" in budget.mm_max_toks_per_item else None
    if trial is not None:
        values = max(map(_count_values, trial.data.get_data().values()))
        patches_per_token = values / patch_values / trial.mm_position.get_num_embeds()
    patches = int(most_tokens * patches_per_token)
    return EncoderLimits(budget.encoder_cache_size, patches, 4 * patches * patch_values, trial)


def _trial_image(processor: BaseMultiModalProcessor) -> MultiModalFeatureSpec | None:
    try:
        pictures = getattr(processor.info.get_hf_processor(), "image_processor", None)
        options = {name: False for name in _TILING_OPTIONS if getattr(pictures, name, False)}
        inputs = processor(
            processor.dummy_inputs.get_dummy_text({"image": 1}),
            processor.info.parse_mm_data({"image": [Image.new("RGB", _TRIAL_SIZE, "gray")]}),
            hf_processor_mm_kwargs=options,
        )
    except Exception as error:
        # Some processors take only certain prompts or sizes, and real requests may well work.
        warn_once(f"The image encoder is not warmed up: its processor raised {error!r}.")
        return None
    return MultiModalFeatureSpec(
        data=inputs["mm_kwargs"]["image"][0],
        modality="image",
        identifier="warm-up",
        mm_position=inputs["mm_placeholders"]["image"][0],
    )


def _count_values(data: object) -> int:
    if isinstance(data, list | tuple):
        return sum(map(_count_values, data))
    return data.numel() if isinstance(data, torch.Tensor) else 0
