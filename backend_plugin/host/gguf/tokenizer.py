"""Rebuilds the tokenizer and the generation config that a GGUF file's metadata describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_WORDS
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_WORDS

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
# Mistral's tokenizer ends a word where a capital follows a small letter.
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEADER = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN_WORDS = (
    f"{_LEADER}{_CAPITAL}*{_SMALL}+|{_LEADER}{_CAPITAL}+{_SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
_SPLITTINGS = {
    **dict.fromkeys(
        ("llama-bpe", "llama-v3", "llama3"),
        _Splitting(_LLAMA3_WORDS, keeps_known_words=True, adds_bos=True),
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(QWEN_WORDS, composes_unicode=True)),
    "qwen35": _Splitting(QWEN35_WORDS, composes_unicode=True),
    "smollm": _Splitting(r"\p{N}", then_like_gpt2=True),
    **dict.fromkeys(
        ("pixtral", "tekken"), _Splitting(_TEKKEN_WORDS, keeps_known_words=True, adds_bos=True)
    ),
}

# Many files name only one token that ends an answer, because llama.cpp knows these by their text.
_ENDING_TOKENS = {
    *("<end_of_turn>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|eom_id|>", "<|eot_id|>", "<|im_end|>"),
    *("<turn|>", "<|tool_response>"),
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
    splitting = _splitting(given)
    try:
        built = _byte_level_tokenizer(given, splitting) if splitting else _gemma4_tokenizer(given)
        names = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding"}
        ids = {role: given.get(f"{name}_token_id") for role, name in names.items()}
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=_with_added_tokens(built, given),
            add_bos_token=given.get("add_bos_token", splitting is None or splitting.adds_bos),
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
    endings.update(given.get("eos_token_ids", ()))  # Ollama's converter writes this list.
    endings |= {index for index, x in enumerate(given.get("tokens", ())) if x in _ENDING_TOKENS}
    sampling = _section(metadata, "general.sampling.")
    config = {name: sampling[key] for key, name in _SAMPLING_NAMES.items() if key in sampling}
    return config | {"do_sample": True, "eos_token_id": sorted(endings) or None}


def _splitting(given: Mapping[str, Any]) -> _Splitting | None:
    """None for Gemma 4, which does not cut text into words."""
    model, name = given.get("model"), str(given.get("pre"))
    if model == "gemma4" or (model, name) == ("llama", "gemma4"):  # The second is Ollama's.
        return None
    if model != "gpt2":
        kind = "SentencePiece" if model == "llama" else shown(model)
        raise UnsupportedError(f"the tokenizer of this GGUF file ({kind})", _GIVE_TOKENIZER)
    if name not in _SPLITTINGS:
        subject = f"the pre-tokenizer of this GGUF file ({shown(name)})"
        raise UnsupportedError(subject, _GIVE_TOKENIZER)
    return _SPLITTINGS[name]


def _merging_tokenizer(given: Mapping[str, Any], **settings: bool) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(given["tokens"])}
    merges = [tuple(merge.split(" ")) for merge in given["merges"]]
    return Tokenizer(models.BPE(vocabulary, merges, **settings))


def _gemma4_tokenizer(given: Mapping[str, Any]) -> Tokenizer:
    """It merges characters, and spells in bytes only those for which it has no token."""
    tokenizer = _merging_tokenizer(given, byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE_MARK)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def _byte_level_tokenizer(given: Mapping[str, Any], splitting: _Splitting) -> Tokenizer:
    tokenizer = _merging_tokenizer(given, ignore_merges=splitting.keeps_known_words)
    if splitting.composes_unicode:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(splitting.words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting.then_like_gpt2),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _with_added_tokens(tokenizer: Tokenizer, given: Mapping[str, Any]) -> Tokenizer:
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
