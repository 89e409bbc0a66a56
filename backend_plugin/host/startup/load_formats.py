"""Which values of `--load-format` work here, and why the others do not."""

from collections.abc import Iterator
from importlib.util import find_spec

from vllm.config import ModelConfig, VllmConfig

_USE_THE_DEFAULT = "Leave it out: the default reads the same safetensors files."

# Each format that loads, with the package that it needs beyond vLLM's own dependencies.
WORKING_FORMATS = {
    "auto": None,
    "dummy": None,
    "hf": None,
    "mistral": None,
    "npcache": None,
    "pt": None,
    "runai_streamer": "runai_model_streamer",
    "runai_streamer_sharded": "runai_model_streamer",
    "safetensors": None,
    "sharded_state": None,
    "tensorizer": "tensorizer",
}

# Each format that does not, with the way out.
REFUSED_FORMATS = {
    "fastsafetensors": f"vLLM reads it into CUDA memory only. {_USE_THE_DEFAULT}",
    "instanttensor": f"vLLM reads it into CUDA memory only. {_USE_THE_DEFAULT}",
    "ipc_cache": "It maps the CUDA memory of another process. Leave it out.",
    "modelexpress": "It copies weights from the GPUs of other servers. Leave it out.",
}

# These formats hold a rank's parameters in the layout that the saving engine's kernels used.
SAVED_STATE_FORMATS = ("sharded_state", "runai_streamer_sharded")


def load_format_problems(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """Each problem's subject and way out. A format that another plugin registers is let through."""
    name, model = config.load_config.load_format, config.model_config
    flag = f"--load-format {name}"
    if name in REFUSED_FORMATS:
        yield flag, REFUSED_FORMATS[name]
    if (package := WORKING_FORMATS.get(name)) and find_spec(package) is None:
        yield f"{flag} without the package {package.replace('_', '-')}", "Install it."
    if name in SAVED_STATE_FORMATS and model is not None and _is_rearranged_when_loaded(model):
        yield (
            f"{flag} for a quantized checkpoint or a model with experts",
            "The engine that saved it may have reordered those weights for its own kernels. "
            "Serve the original checkpoint.",
        )


def _is_rearranged_when_loaded(model: ModelConfig) -> bool:
    return model.is_moe or model.model_arch_config.quantization_config is not None
