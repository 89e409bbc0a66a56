"""Attention reads a cache group's own lengths, where they differ from the step's."""

import pytest
import torch

from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.devices.reference.device import ReferenceDevice
from tests.support.attention import Latents, Sequences
from tests.support.group_lengths import CHANGES


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("problem", [Sequences, Latents])
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_the_steps_lengths_change_no_bit(monkeypatch, device, problem, change):
    ops = (CpuDevice() if device == "cpu" else ReferenceDevice(torch.device("cpu"))).ops
    sequences, counts = problem([70, 5, 33], kv_heads=1), [20, 5, 1]
    expected = sequences.attend_last(ops, counts, sequences.options())
    plan_attention = ops.plan_attention

    def plan_changed(step, group):
        changed = change(step)
        return plan_attention(changed, changed.groups[0])

    monkeypatch.setattr(ops, "plan_attention", plan_changed)
    assert torch.equal(sequences.attend_last(ops, counts, sequences.options()), expected)
