"""In the front end, checks a request's prompt embeddings and brings them into one form.

A bad request must not get as far as the scheduler, which would cache its blocks for later ones.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest

_MODALITY = "prompt_embeds"


def embedding_width(model_config: ModelConfig) -> int:
    # OPT's embeddings can be narrower than its layers.
    own = getattr(model_config.hf_text_config, "word_embed_proj_dim", None)
    return own or model_config.get_hidden_size()


def settle_embeddings(request: EngineCoreRequest, model_config: ModelConfig) -> None:
    """Raises the error that fails the request, or leaves its embeddings as the worker needs them.

    They are then in `prompt_embeds`, in the model's dtype, with a row for each prompt position.
    """
    if request.prompt_embeds is not None:
        request.prompt_embeds = _checked(request.prompt_embeds, model_config)
        _check_tokens(request, model_config.get_vocab_size())
    elif any(item.modality == _MODALITY for item in request.mm_features or ()):
        _move_out_of_media(request, model_config)
    else:
        return
    if request.sampling_params is not None and request.sampling_params.prompt_logprobs is not None:
        _refuse("have no tokens for prompt_logprobs or echo to score. Leave those out")
    embeddings: Any = request.prompt_embeds
    is_token = torch.tensor(request.prompt_is_token_ids or [False] * len(embeddings)).bool()
    if not embeddings[~is_token].isfinite().all():
        _refuse(f"hold a value that is NaN or infinite in the model's dtype, {model_config.dtype}")
    if is_token.any():
        # The prefix cache hashes these rows, but not which of them count. No accepted embedding is
        # NaN, so a token's position now never gets the hash of an embedding's.
        request.prompt_embeds = embeddings.masked_fill(is_token.unsqueeze(1), math.nan)


def _checked(embeddings: Tensor, model_config: ModelConfig) -> Tensor:
    width = embedding_width(model_config)
    if embeddings.ndim != 2 or embeddings.shape[1] != width:
        _refuse(f"have the shape {list(embeddings.shape)}, but this model takes [tokens, {width}]")
    if not embeddings.is_floating_point():
        _refuse(f"have the dtype {embeddings.dtype}, but must be floating-point numbers")
    return embeddings.detach().to_dense().to(model_config.dtype).contiguous()


def _check_tokens(request: EngineCoreRequest, vocab_size: int) -> None:
    tokens, is_token = request.prompt_token_ids, request.prompt_is_token_ids
    rows = len(request.prompt_embeds)
    if tokens is None:
        if is_token is not None:
            _refuse("come with prompt_is_token_ids, but without prompt_token_ids")
        return
    if len(tokens) != rows or (is_token is not None and len(is_token) != rows):
        _refuse(f"have {rows} rows, and prompt_token_ids and prompt_is_token_ids must be as long")
    for index, token in enumerate(tokens):
        if not 0 <= token < vocab_size and (is_token is None or is_token[index]):
            _refuse(f"come with the token id {token}, outside the vocabulary of {vocab_size}")


def _move_out_of_media(request: EngineCoreRequest, model_config: ModelConfig) -> None:
    """In a chat that also has images, vLLM lists each run of embeddings as a media item."""
    is_token = [True] * len(request.prompt_token_ids)
    whole = torch.zeros(len(is_token), embedding_width(model_config), dtype=model_config.dtype)
    for item in request.mm_features:
        if item.modality == _MODALITY:
            place = item.mm_position
            rows = slice(place.offset, place.offset + place.length)
            whole[rows] = _checked(item.data["embedding"].data, model_config)
            is_token[rows] = [False] * place.length
    request.mm_features = [item for item in request.mm_features if item.modality != _MODALITY]
    request.prompt_embeds, request.prompt_is_token_ids = whole, is_token


def _refuse(problem: str) -> NoReturn:
    raise VLLMValidationError(f"prompt_embeds {problem}.", parameter="prompt_embeds")
