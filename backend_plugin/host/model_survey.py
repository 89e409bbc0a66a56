"""Whether a model runs and what memory it needs, from its config alone."""

import tempfile
from dataclasses import dataclass

import torch
from vllm import platforms
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

from backend_plugin.core.errors import PluginError
from backend_plugin.core.memory import format_bytes
from backend_plugin.host.attention import PluginAttentionBackend
from backend_plugin.host.cache_layers import refuse_foreign_layers
from backend_plugin.host.cache_planner import cache_costs, describe_layers
from backend_plugin.host.cache_size import cache_demand
from backend_plugin.host.layers.registry import register_layers
from backend_plugin.host.loading import weight_bytes
from backend_plugin.host.process_groups import start_process_groups, stop_process_groups


@dataclass(frozen=True)
class ModelSurvey:
    architecture: str
    dtype: str
    max_model_len: int
    weights_bytes: int
    activations_bytes: int
    cache_for_one_request_bytes: int

    def require_room(self, free: int) -> None:
        needed = self.weights_bytes + self.activations_bytes + self.cache_for_one_request_bytes
        if needed > free:
            raise PluginError(
                f"The model needs {format_bytes(needed)} to serve one request of "
                f"{self.max_model_len} tokens, but {format_bytes(free)} is free. Lower "
                "--max-model-len, or use a smaller model or a larger machine."
            )


def survey_model(name: str, dtype: str, max_model_len: int | None) -> ModelSurvey:
    """Raises what `vllm serve` would refuse the model with."""
    arguments = EngineArgs(name, dtype=dtype, max_model_len=max_model_len)
    try:
        return _survey_alone(arguments.create_engine_config(UsageContext.OPENAI_API_SERVER))
    except PluginError:
        raise
    except Exception as error:
        raise PluginError(f"vLLM cannot use {name}: {type(error).__name__}: {error}") from error


def _survey_alone(config: VllmConfig) -> ModelSurvey:
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        start_process_groups(config, 0, 0, f"file://{folder}/rendezvous")
        try:
            return _survey(config)
        finally:
            stop_process_groups()
            # vLLM shares these between models, and the survey's hold no data.
            rotary_embedding._ROPE_DICT.clear()


def _survey(config: VllmConfig) -> ModelSurvey:
    model_config = config.model_config
    register_layers(model_config)
    with set_default_torch_dtype(model_config.dtype), torch.device("meta"):
        model = initialize_model(config)
    refuse_foreign_layers(config)
    platforms.current_platform.update_block_size_for_backend(config)
    layers = describe_layers(config)
    layouts = [layout.name for layout in PluginAttentionBackend.supported_kv_cache_layouts()]
    resolve_kv_cache_layout(config, [layouts], list(layers.values()))
    demand = cache_demand(config, model, cache_costs(config, layers))
    return ModelSurvey(
        model_config.architecture,
        str(model_config.dtype).removeprefix("torch."),
        model_config.max_model_len,
        weight_bytes(model),
        demand.activations,
        demand.one_request,
    )
