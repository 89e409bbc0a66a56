"""Rebuilds the tokenizer and the generation config that a GGUF file's metadata describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_WORDS

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.host.quantization.fields import shown

_GIVE_TOKENIZER = "Add --tokenizer with the name or the folder of the original model."


class _Splitting(NamedTuple):
    """How text is cut into words before their bytes are merged. The file gives only its name."""

    words: str
    then_like_gpt2: bool = False
    composes_unicode: bool = False
    keeps_known_words: bool = False
    adds_bos: bool = False  # where the file does not say


# Llama 3 differs from Qwen in keeping up to three digits together.
_LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_SPLITTINGS = {
    **dict.fromkeys(
        ("llama-bpe", "llama-v3", "llama3"),
        _Splitting(_LLAMA3_WORDS, keeps_known_words=True, adds_bos=True),
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(QWEN_WORDS, composes_unicode=True)),
    "smollm": _Splitting(r"\p{N}", then_like_gpt2=True),
}

# Many files name only one token that ends an answer, because llama.cpp knows these by their text.
_ENDING_TOKENS = {
    *("<end_of_turn>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|eom_id|>", "<|eot_id|>", "<|im_end|>"),
}
_SAMPLING_NAMES = {
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}


def write_tokenizer(metadata: Mapping[str, Any], folder: Path) -> None:
    given = _section(metadata, "tokenizer.ggml.")
    if given.get("model") != "gpt2":
        kind = "SentencePiece" if given.get("model") == "llama" else shown(given.get("model"))
        raise UnsupportedError(f"the tokenizer of this GGUF file ({kind})", _GIVE_TOKENIZER)
    if (splitting := _SPLITTINGS.get(str(given.get("pre")))) is None:
        subject = f"the pre-tokenizer of this GGUF file ({shown(given.get('pre'))})"
        raise UnsupportedError(subject, _GIVE_TOKENIZER)
    try:
        names = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding"}
        ids = {role: given.get(f"{name}_token_id") for role, name in names.items()}
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=_byte_level_tokenizer(given, splitting),
            add_bos_token=given.get("add_bos_token", splitting.adds_bos),
            add_eos_token=given.get("add_eos_token", False),
            chat_template=metadata.get("tokenizer.chat_template"),
            **{role: given["tokens"][index] for role, index in ids.items() if index is not None},
        )
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise PluginError(
            f"The tokenizer of this GGUF file is damaged: {error!r}. {_GIVE_TOKENIZER}"
        ) from error
    tokenizer.save_pretrained(folder)


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    given = _section(metadata, "tokenizer.ggml.")
    keys = ("eos_token_id", "eot_token_id", "eom_token_id")
    endings = {given[key] for key in keys if key in given}
    endings |= {index for index, x in enumerate(given.get("tokens", ())) if x in _ENDING_TOKENS}
    sampling = _section(metadata, "general.sampling.")
    config = {name: sampling[key] for key, name in _SAMPLING_NAMES.items() if key in sampling}
    return config | {"do_sample": True, "eos_token_id": sorted(endings) or None}


def _byte_level_tokenizer(given: Mapping[str, Any], splitting: _Splitting) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(given["tokens"])}
    merges = [tuple(merge.split(" ")) for merge in given["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.keeps_known_words))
    if splitting.composes_unicode:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(splitting.words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting.then_like_gpt2),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind == TokenType.CONTROL)
            for token, kind in zip(given["tokens"], given["token_type"], strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return tokenizer


def _section(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}
