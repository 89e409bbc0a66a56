"""Fails a request whose prompt has a token that the model has no embedding for."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.compat.versions import VLLM
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.inputs import SingletonInput
    from vllm.v1.engine.input_processor import InputProcessor


def _check_tokens(validate: Callable[..., None]) -> Callable[..., None]:
    def validate_with_tokens(
        self: "InputProcessor",
        encoder_input: "SingletonInput | None",
        decoder_input: "SingletonInput",
    ) -> None:
        from vllm.exceptions import VLLMValidationError

        validate(self, encoder_input, decoder_input)
        if "prompt_embeds" in decoder_input:
            return  # patches/checked_prompt_embeddings.py knows which of its tokens count
        size = self.model_config.get_vocab_size()
        # An image's placeholder tokens may lie outside the vocabulary, as they are not embedded.
        media = [
            range(place.offset, place.offset + place.length)
            for places in decoder_input.get("mm_placeholders", {}).values()
            for place in places
        ]
        for index, token in enumerate(decoder_input.get("prompt_token_ids") or ()):
            if not 0 <= token < size and not any(index in span for span in media):
                raise VLLMValidationError(
                    f"Token id {token} is out of the model's vocabulary of {size} tokens.",
                    parameter="prompt",
                )

    return validate_with_tokens


PATCH = Patch(
    name="prompt_tokens_in_vocabulary",
    reason=(
        "vLLM checks a prompt against the tokenizer, which may be absent or larger than the model. "
        "A token beyond the embedding would end the engine, and every request with it."
    ),
    remove_when="vLLM 0.34 is no longer supported. Later releases check this.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.34.0/vllm/v1/engine/input_processor.py",
    # vLLM 0.35 changed only a bound inside a check, which no probe can see.
    gate=VLLM.before("0.35"),
    replacements=(
        Replacement(
            "vllm.v1.engine.input_processor:InputProcessor._validate_model_inputs",
            ("self", "encoder_input", "decoder_input"),
            _check_tokens,
        ),
    ),
)
