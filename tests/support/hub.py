"""Published models, downloaded into folders."""

from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# This one is always loaded by its name, so that the tests cover that too.
GPT2 = "openai-community/gpt2"


@cache
def downloaded(name):
    """The folder of the commit whose files the hub serves.

    A mirror of the hub may report a newer commit than the one it holds, and a client that asks for
    that commit's list of files then finds nothing.
    """
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    patterns = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
    return snapshot_download(name, revision=commit, allow_patterns=patterns)


def loadable(model):
    """What to give vLLM or transformers for a test's model, which is a name or a path."""
    return downloaded(model) if model in (SMOLLM, SMOLVLM) else str(model)
