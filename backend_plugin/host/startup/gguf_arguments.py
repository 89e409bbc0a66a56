"""Rewrites the engine's arguments when the model is a GGUF file, which vLLM cannot read."""

import copy
from collections.abc import Iterator
from pathlib import Path

from vllm.engine.arg_utils import EngineArgs

from backend_plugin.core.errors import PluginError
from backend_plugin.host.gguf.folder import write_folder
from backend_plugin.host.startup.problems import report_unsupported


def with_gguf_opened(arguments: EngineArgs) -> EngineArgs:
    """The model becomes a folder with its config and tokenizer, and `model_weights` is the file."""
    if _is_gguf((arguments.speculative_config or {}).get("model")):
        report_unsupported([("a GGUF file as a drafter", "Use the drafter's original checkpoint.")])
    if not _is_gguf(arguments.model):
        return arguments
    path = Path(arguments.model).absolute()
    if not path.is_file():
        raise PluginError(
            f"There is no file {arguments.model}. A GGUF model must be a local file, which "
            "`hf download REPOSITORY FILE` fetches."
        )
    report_unsupported(_problems(arguments))
    opened = copy.copy(arguments)
    if arguments.tokenizer == arguments.model:
        opened.tokenizer = None
    folder = write_folder(path, not (opened.tokenizer or arguments.skip_tokenizer_init))
    opened.model, opened.model_weights = str(folder), str(path)
    opened.served_model_name = arguments.served_model_name or arguments.model
    # vLLM used to need these two flags for such a file.
    if arguments.quantization == "gguf":
        opened.quantization = None
    opened.load_format, opened.hf_config_path = "auto", None
    return opened


def _is_gguf(model: object) -> bool:
    """Ollama's files have no suffix, but no other kind of model is a single file."""
    return bool(model) and (Path(str(model)).is_file() or _has_suffix(Path(str(model))))


def _has_suffix(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def _problems(arguments: EngineArgs) -> Iterator[tuple[str, str]]:
    if arguments.load_format not in ("auto", "gguf"):
        yield f"--load-format {arguments.load_format} with a GGUF file", "Leave it out."
    if arguments.hf_config_path:
        yield "--hf-config-path with a GGUF file", "Change single fields with --hf-overrides."
    if str((arguments.speculative_config or {}).get("method")).endswith("mtp"):
        yield "MTP with a GGUF file", "Use the ngram method, or the model's original checkpoint."
