"""The start-up trial of AMX. Another instruction set stands in for it, with faults injected."""

from types import SimpleNamespace

import pytest
import torch

from backend_plugin.devices.cpu.amx_trial import check_amx
from backend_plugin.devices.cpu.extension import load_extension


class PretendExtension:
    def __init__(self, isa, denied=False):
        self.isa, self.amx_is_denied = isa, lambda: denied
        self.selected_isa = lambda: self.isa

    def select_isa(self, name):
        self.isa = name


class FaultyLibrary:
    """One element of `op`'s result is wrong while AMX is selected."""

    def __init__(self, extension, op):
        self._extension, self._op = extension, op
        load_extension()

    def __getattr__(self, name):
        def call(out, *arguments):
            getattr(torch.ops.backend_plugin, name).default(out, *arguments)
            if name == self._op and self._extension.isa == "amx":
                out.view(-1)[-1] += 0.5

        return SimpleNamespace(default=call)


@pytest.mark.parametrize("op", [None, "linear", "paged_attention"])
def test_a_wrong_result_costs_amx_and_a_warning(op, plugin_warnings):
    extension = PretendExtension("amx")
    check_amx(extension, FaultyLibrary(extension, op))
    assert extension.isa == ("avx512_bf16" if op else "amx")
    assert ["wrong result" in text for text in plugin_warnings] == [True] * bool(op)


def test_a_denied_permission_is_explained(plugin_warnings):
    check_amx(PretendExtension("avx512_bf16", denied=True), None)
    assert ["Linux 5.16" in text for text in plugin_warnings] == [True]
