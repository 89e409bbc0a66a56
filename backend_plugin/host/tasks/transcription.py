"""Generation by a model that turns speech into text. Only the server's routes differ."""

from typing import ClassVar

from torch import nn
from vllm.model_executor.models.interfaces import supports_transcription

from backend_plugin.host.tasks.generation import Generation


class Transcription(Generation):
    names: ClassVar[tuple[str, ...]] = ("transcription",)


class GenerationAndTranscription(Generation):
    names: ClassVar[tuple[str, ...]] = ("generate", "transcription")


def generation_class(model: nn.Module) -> type[Generation]:
    if not supports_transcription(model):
        return Generation
    return Transcription if model.supports_transcription_only else GenerationAndTranscription
