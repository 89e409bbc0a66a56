"""A guard on one of vLLM's attributes must not vanish when that attribute is renamed."""

from types import SimpleNamespace

import pytest

from backend_plugin.host.layers.experts import settings_beyond_our_op

PLAIN = {
    "activation": SimpleNamespace(value="silu"),
    "scoring_func": "softmax",
    "top_k": 2,
    "apply_router_weight_on_input": False,
    "moe_config": SimpleNamespace(has_hash_routing=False),
    "swiglu_alpha": None,
    "swiglu_beta": None,
    "swiglu_limit": None,
}


def test_every_setting_that_the_experts_op_lacks_is_listed():
    assert settings_beyond_our_op(SimpleNamespace(**PLAIN)) == []
    layer = SimpleNamespace(**{**PLAIN, "swiglu_limit": 0.0, "scoring_func": "sqrtsoftplus"})
    assert settings_beyond_our_op(layer) == ["scoring_func sqrtsoftplus", "swiglu_limit"]


@pytest.mark.parametrize("renamed", PLAIN)
def test_a_renamed_attribute_of_the_experts_is_an_error(renamed):
    layer = SimpleNamespace(**{name: value for name, value in PLAIN.items() if name != renamed})
    with pytest.raises(AttributeError, match=renamed):
        settings_beyond_our_op(layer)
