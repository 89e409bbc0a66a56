"""Recognises a ModelSlim checkpoint, whose config.json does not say that it is quantized."""

import copy
from pathlib import Path

from vllm.engine.arg_utils import EngineArgs

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError
from backend_plugin.host.quantization.fields import MODELSLIM_FILE, MODELSLIM_NAME
from backend_plugin.host.quantization.registry import admit_quantization


def with_modelslim_found(arguments: EngineArgs, device: Device) -> EngineArgs:
    """Only a local folder is searched. A checkpoint on a hub needs `--quantization ascend`."""
    folder = Path(arguments.model)
    if folder.is_dir() and (folder / MODELSLIM_FILE).is_file():
        if arguments.quantization not in (None, MODELSLIM_NAME):
            raise PluginError(
                f"{folder} is already quantized, by ModelSlim. Leave out --quantization."
            )
        arguments = copy.copy(arguments)
        arguments.quantization = MODELSLIM_NAME
    elif folder.is_dir() and arguments.quantization == MODELSLIM_NAME:
        raise PluginError(
            f"--quantization {MODELSLIM_NAME} is for ModelSlim's checkpoints, and {folder} has no "
            f"{MODELSLIM_FILE}. Leave the flag out."
        )
    if arguments.quantization == MODELSLIM_NAME:
        # vLLM asks the platform only about names that it already knows.
        admit_quantization(MODELSLIM_NAME, device)
    return arguments
