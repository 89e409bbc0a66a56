"""Tiny Gemma 3 and Gemma 4 checkpoints with vision towers, whose image tokens see each other."""

from functools import cache

import torch
from tokenizers import Tokenizer, models

from tests.support.tiny_models import (
    COMMON,
    RECIPES,
    model_folder,
    rename_weights,
    roughen,
    tiny_config,
)

IMAGE = {"gemma3": "<start_of_image>", "gemma4": "<image>", "gemma4-unified": "<image>"}
_SPECIAL = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image>",
    "audio_token": "<audio>",
    "boa_token": "<start_of_audio>",
    "eoa_token": "<end_of_audio>",
}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}


def _tokenizer():
    """One token for each character, and those for runs of newlines that vLLM looks up."""
    import transformers as hf

    merges = [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")]
    words = ["<pad>", "<bos>", "<eos>", "\n", *map("".join, merges), *map(chr, range(32, 127))]
    model = models.BPE({word: index for index, word in enumerate(words)}, merges)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(model),
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=_SPECIAL,
    )


def _unified(tokenizer):
    """The processor and the config of the Gemma 4 that embeds its patches without a tower."""
    import transformers as hf

    processor = hf.Gemma4UnifiedProcessor(
        hf.Gemma4UnifiedAudioFeatureExtractor(),
        hf.Gemma4UnifiedImageProcessor(patch_size=4, max_soft_tokens=70),
        tokenizer,
        hf.Gemma4UnifiedVideoProcessor(patch_size=4),
        image_seq_length=70,
    )
    text = {**COMMON, **RECIPES["gemma4"][1], "num_kv_shared_layers": 0}
    widths = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
    return processor, hf.Gemma4UnifiedConfig(
        text_config={key: value for key, value in text.items() if "per_layer_input" not in key},
        vision_config={**widths, "patch_size": 4, "num_soft_tokens": 70},
        boi_token_id=tokenizer.boi_token_id,
        eoi_token_id=tokenizer.eoi_token_id,
        image_token_id=tokenizer.image_token_id,
        video_token_id=processor.video_token_id,
        audio_token_id=tokenizer.audio_token_id,
    )


@cache
def tiny_gemma_with_images(name):
    """An image has 36 tokens in Gemma 3 and up to 70 in Gemma 4, more than the sliding window."""
    import transformers as hf

    folder, tokenizer = model_folder(f"{name}-vision"), _tokenizer()
    if name == "gemma3":
        pictures = hf.Gemma3ImageProcessor(size={"height": 24, "width": 24})
        processor = hf.Gemma3Processor(pictures, tokenizer, image_seq_length=36)
        config = hf.Gemma3Config(
            text_config=tiny_config(name).to_dict(),
            vision_config={**_TOWER, "image_size": 24, "vision_use_head": False},
            mm_tokens_per_image=36,
            boi_token_index=tokenizer.boi_token_id,
            eoi_token_index=tokenizer.eoi_token_id,
            image_token_index=tokenizer.image_token_id,
        )
    elif name == "gemma4-unified":
        processor, config = _unified(tokenizer)
    else:
        pictures = hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
        audio, videos = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4VideoProcessor(patch_size=4)
        processor = hf.Gemma4Processor(audio, pictures, tokenizer, videos, image_seq_length=70)
        tower = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
        # With a shared cache, nothing would read what the layers without a window make of an image.
        text = {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 0}
        config = hf.Gemma4Config(
            text_config=tiny_config(name, **text).to_dict(),
            vision_config={**_TOWER, **tower, "default_output_length": 70},
            boi_token_id=tokenizer.boi_token_id,
            eoi_token_id=tokenizer.eoi_token_id,
            image_token_id=tokenizer.image_token_id,
            video_token_id=processor.video_token_id,
            audio_token_id=tokenizer.audio_token_id,
            vision_soft_tokens_per_image=70,
        )
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    model = roughen(hf.AutoModelForImageTextToText.from_config(config))
    if name == "gemma3":  # it starts as zeros, which would make all image tokens alike
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    if name == "gemma4-unified":  # zeros here would hide a patch's position
        torch.nn.init.normal_(model.model.embed_vision.pos_embedding)
    model.save_pretrained(folder)
    if name == "gemma3":  # vLLM knows only the published names of the tower's weights
        rename_weights(folder, r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.")
    return str(folder)
