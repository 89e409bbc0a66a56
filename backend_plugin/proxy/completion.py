"""A client's completion or chat request, and the version of it that each instance gets.

Values stay raw JSON, so they reach both instances byte for byte. Validation is left to the decode
instance, except for fields that could make a server connect to an address of the client's choice.
"""

import re
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Raw

from backend_plugin.proxy.errors import ProxyError

# Connectors read host names and addresses from these fields, so a client may not set them.
_RESERVED = ("kv_transfer_params", "ec_transfer_params")
# A prefill instance is asked for one unstreamed token, which nobody reads. These fields would be
# invalid in such a request, or would cause needless work.
_DECODER_ONLY = frozenset(
    {
        "echo",
        "logprob_token_ids",
        "logprobs",
        "max_completion_tokens",
        "min_tokens",
        "n",
        "return_prompt_text",
        "return_token_ids",
        "stream_options",
        "structured_outputs",
        "top_logprobs",
    }
)
_MEDIA_KEYS = ("image_url", "audio_url", "video_url")
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')
_NULL = Raw(b"null")
# Parsing may create an object for each `[`, `{` and `:`, and blocks every other client's stream
# meanwhile. The count includes those inside strings, but a prompt of a million tokens has fewer.
MAX_STRUCTURE_MARKS = 2**21


class Completion:
    def __init__(self, body: bytes, *, chat: bool) -> None:
        if sum(map(body.count, (b"[", b"{", b":"))) > MAX_STRUCTURE_MARKS:
            raise ProxyError(
                400, f"The body has more than {MAX_STRUCTURE_MARKS} lists, objects and keys."
            )
        self._chat = chat
        self._fields = _parse_object(body, "The body")
        extras = self._fields.get("vllm_xargs", _NULL)
        # vLLM copies `vllm_xargs` to where connectors look for their parameters.
        nested = {} if extras == _NULL else _parse_object(extras, "vllm_xargs")
        for name in _RESERVED:
            if self._fields.pop(name, _NULL) != _NULL or name in nested:
                raise ProxyError(400, f"A client cannot set {name}. Leave it out.", name)
        # Each instance would fetch the URL for itself, and the two might get different images.
        if not all(url.startswith("data:") for url in _media_urls(self._fields.get("messages"))):
            raise ProxyError(400, "Send media as data: URLs. No server fetches any.", "messages")

    @property
    def can_disaggregate(self) -> bool:
        """Whether the decode instance could use a KV cache from a prefill instance.

        vLLM also accepts strings such as "true" and "-1", so any doubtful value makes this false.
        """
        # With `echo`, a chat always computes prompt logprobs, and a completion if it has any.
        scores_prompt = self._has("prompt_logprobs") or (
            self._has("echo") and (self._chat or self._has("logprobs"))
        )
        # Where -1 cuts the prompt depends on max_tokens, and in a different way in each release.
        cut_is_fixed = bytes(self._fields.get("truncate_prompt_tokens", _NULL)).isdigit()
        return not (
            scores_prompt
            or self._has("use_beam_search")
            or self._has_several_prompts()
            or (self._has("truncate_prompt_tokens") and not cut_is_fixed)
        )

    def for_decoder(self, kv_transfer_params: Mapping[str, str] | None = None) -> bytes:
        ticket = {"kv_transfer_params": kv_transfer_params} if kv_transfer_params else {}
        return msgspec.json.encode({**self._fields, **ticket})

    def for_prefiller(self, kv_transfer_params: Mapping[str, str]) -> bytes:
        # Mistral's chat template, among others, writes `response_format` into the prompt.
        dropped = _DECODER_ONLY if self._chat else _DECODER_ONLY | {"response_format"}
        kept = {name: value for name, value in self._fields.items() if name not in dropped}
        return msgspec.json.encode(
            {**kept, "max_tokens": 1, "stream": False, "kv_transfer_params": kv_transfer_params}
        )

    def _has(self, name: str) -> bool:
        return bytes(self._fields.get(name, _NULL)) not in (b"null", b"false")

    def _has_several_prompts(self) -> bool:
        prompt = self._fields.get("prompt", _NULL)
        if not _LIST_OF_PROMPTS.match(memoryview(prompt)):
            return False
        try:
            msgspec.json.decode(prompt, type=tuple[Raw])
        except (msgspec.ValidationError, RecursionError):
            return True
        return False


def _media_urls(text: Raw | None) -> Iterator[str]:
    try:
        messages = msgspec.json.decode(text or _NULL)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProxyError(400, f"messages is not valid JSON: {error}", "messages") from None
    for message in _objects(messages):
        for part in _objects(message.get("content")):
            for media in filter(None, map(part.get, _MEDIA_KEYS)):
                if url := media.get("url") if isinstance(media, dict) else media:
                    yield url if isinstance(url, str) else "not a URL"


def _objects(values: object) -> list[dict[str, object]]:
    return [x for x in values if isinstance(x, dict)] if isinstance(values, list) else []


def _parse_object(text: bytes | Raw, subject: str) -> dict[str, Raw]:
    try:
        return msgspec.json.decode(text, type=dict[str, Raw])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProxyError(400, f"{subject} is not a JSON object: {error}") from None
