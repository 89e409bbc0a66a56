import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from backend_plugin.core.errors import PluginError
from tests.support.engine import inspect_in_process
from tests.support.patches import forced
from tests.support.tiny_models import tiny_model
from tests.support.vision import tiny_qwen_vl


def decoder_config(model, **changes):
    transfer = {"kv_connector": "MooncakeLayerwiseConnector", "kv_role": "kv_consumer", **changes}
    with inspect_in_process():
        arguments = EngineArgs(model, kv_transfer_config=KVTransferConfig(**transfer))
        return arguments.create_engine_config()


def test_only_the_patch_keeps_a_decoder_from_accepting_embeddings():
    def accepts():
        return decoder_config(tiny_qwen_vl()).model_config.multimodal_config.enable_mm_embeds

    assert not accepts()
    with forced("decoder_refuses_embeddings", False):
        assert accepts()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kv_connector": "NixlConnector"}, "Use MooncakeLayerwiseConnector"),
        ({"kv_role": "kv_both"}, "Use kv_producer or kv_consumer"),
        ({"kv_port": 0}, "kv_port must be from 1 to 65535"),
        ({"kv_connector_extra_config": {"tp_size": 2}}, "unknown field `tp_size`"),
        ({"kv_connector_extra_config": {"timeout": 0}}, "timeout"),
    ],
)
def test_a_setting_that_would_not_work_is_refused(changes, cause):
    with pytest.raises(PluginError, match=cause):
        decoder_config(tiny_model("llama"), **changes)
