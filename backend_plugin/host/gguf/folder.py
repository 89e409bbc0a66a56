"""Writes the small files that vLLM expects in a checkpoint's folder, from a GGUF file's header."""

import atexit
import json
import tempfile
from pathlib import Path

from backend_plugin.core.errors import PluginError
from backend_plugin.host.gguf.checkpoint import GgufCheckpoint
from backend_plugin.host.gguf.config import model_config
from backend_plugin.host.gguf.dialects import in_standard_form
from backend_plugin.host.gguf.file import parts_of, read_header
from backend_plugin.host.gguf.tensor import FileTensor
from backend_plugin.host.gguf.tokenizer import generation_config, write_tokenizer


def write_folder(path: Path, with_tokenizer: bool) -> Path:
    """The folder lasts as long as this process, because engines read it as they start."""
    header, parts = in_standard_form(read_header(path)), parts_of(path)
    tensors = {name: FileTensor(name, parts[x.part], x) for name, x in header.tensors.items()}
    config = model_config(header, lambda name: tensors[name].floats())
    GgufCheckpoint(path, header.tensors, config).refuse_unreadable_types()
    try:
        generation = generation_config(header.metadata)
    except TypeError as error:
        raise PluginError(f"The tokens of {path} are damaged: {error}.") from error

    temporary = tempfile.TemporaryDirectory(prefix="gguf-")
    atexit.register(temporary.cleanup)
    folder = Path(temporary.name)
    # Workers find the tensors in the config, which saves them from parsing the vocabulary again.
    (folder / "config.json").write_text(json.dumps(config | {"gguf_tensors": header.tensors}))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    if with_tokenizer:
        write_tokenizer(header.metadata, folder)
    return folder
