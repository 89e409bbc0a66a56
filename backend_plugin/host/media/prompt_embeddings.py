"""Feeds the model the embeddings that a request gives in place of its prompt's tokens."""

import torch
from torch import nn
from vllm.config import VllmConfig

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.step.participant import Participant


class PromptEmbeddings(Participant):
    def __init__(self, config: VllmConfig, model: nn.Module, device: torch.device) -> None:
        raise UnsupportedError("--enable-prompt-embeds", "Leave it out.")
