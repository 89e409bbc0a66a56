import pytest
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum as Member

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.cache.state_kinds import StateKind, state_kind
from tests.support.patches import forced

RUNS = {
    "GDN_ATTN": StateKind.GATED_DELTA,
    "LINEAR": StateKind.LIGHTNING,
    "MAMBA1": StateKind.MAMBA1,
    "MAMBA2": StateKind.MAMBA2,
    "SHORT_CONV": StateKind.SHORT_CONVOLUTION,
}


@pytest.mark.parametrize("member", Member, ids=lambda member: member.name)
def test_every_built_in_member_has_its_own_kind(member):
    if member.name != "CUSTOM":
        assert state_kind(member) is RUNS[member.name]
    else:
        with pytest.raises(UnsupportedError, match=f"of the kind {member.name}"):
            state_kind(member)


def test_both_spellings_give_one_kind():
    assert (
        state_kind("gdn_attention") is state_kind("linear_attention") is state_kind(Member.GDN_ATTN)
    )
    assert state_kind("mamba2") is state_kind(Member.MAMBA2)


@pytest.mark.parametrize("unknown", ["rwkv", "GDN_ATTN", None, 2])
def test_an_unknown_kind_is_never_taken_for_mamba2(unknown):
    with pytest.raises(UnsupportedError, match="The kinds that run are"):
        state_kind(unknown)


def test_with_the_gate_forced_shut_the_enum_is_not_understood():
    with forced("hybrid_state_kinds", False), pytest.raises(UnsupportedError):
        state_kind(Member.GDN_ATTN)
