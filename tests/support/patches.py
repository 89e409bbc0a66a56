"""Forces the gate of a patch, or a named gate, to show that it matters."""

from contextlib import contextmanager
from dataclasses import replace

from backend_plugin.compat.patching import REGISTRY
from backend_plugin.core.gates import Gate


@contextmanager
def forced(name, is_open):
    declared = [outcome.declaration for outcome in REGISTRY.outcomes.values()]
    assert name in REGISTRY.outcomes
    gate = Gate("forced", lambda _: is_open)
    REGISTRY.revert()
    try:
        REGISTRY.apply([replace(p, gate=gate) if p.name == name else p for p in declared])
        yield
    finally:
        REGISTRY.revert()
        REGISTRY.apply(declared)
