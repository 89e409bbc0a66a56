"""Evaluates guards, which are our gates and probes, as the candidate would answer them."""

import ast
import importlib
from collections.abc import Sequence

from backend_plugin.compat import patching, probes, versions
from backend_plugin.compat.drift.signatures import Arguments, signature_of
from backend_plugin.compat.drift.uses import Uses
from backend_plugin.compat.drift.values import Answer, Helper, Text, Value, is_vllm, only_text
from backend_plugin.compat.gates import gate_states
from backend_plugin.core import gates, patch

# None of these imports vLLM, so their objects can be used as they are.
_HELPER_MODULES = {module.__name__ for module in (gates, patch, patching, probes, versions)}


def helper(module: str, name: str = "") -> Helper | None:
    if module not in _HELPER_MODULES:
        return None
    found = importlib.import_module(module)
    return Helper(getattr(found, name, None) if name else found)


class Guards:
    def __init__(self, uses: Uses, active_patches: dict[str, bool]) -> None:
        self._uses = uses
        self._candidate = uses.candidate
        self._active_patches = gate_states(uses.candidate) | active_patches
        self.probed: set[ast.Constant] = set()  # paths that need not exist

    def call(
        self, line: int, function: object, given: Sequence[Value | None], call: Arguments
    ) -> Value | None:
        """`given` holds the positional arguments, then the keywords."""
        for value in given:
            self.probed.update(value.literals if isinstance(value, Text) else ())
        texts = [text for text in map(only_text, given) if text is not None]
        literal = bool(given) and len(texts) == len(given)
        if function is probes.find_symbol:
            return self._uses.require(line, texts) if literal else None
        if function is probes.call_with_accepted:
            self._call_with_accepted(line, given[0] if given else None, call)
            return None
        if function in (probes.has_symbol, probes.has_parameter):
            if not literal or not is_vllm(texts[0].partition(":")[0]):
                return Answer(None)
            ask = self._candidate.has_symbol if len(texts) == 1 else self._candidate.has_parameter
            return Answer(ask(*texts))
        if function in (patching.patch_is_active, patching.gate_is_open):
            return Answer(self._active_patches.get(texts[0]) if literal else None)
        if function is versions.version_is:
            return self._ask(Helper(versions.VLLM.version_is(*texts)) if literal else None)
        if function is versions.is_open:
            return self._ask(given[0] if given else None)
        if _builds_gate(function) and callable(function) and literal:
            keywords = dict(zip(call.keywords, texts[call.positional :], strict=True))
            return Helper(function(*texts[: call.positional], **keywords))
        return None

    def _ask(self, gate: Value | None) -> Answer:
        if isinstance(gate, Helper) and isinstance(gate.target, gates.Gate):
            return Answer(gate.target.is_open(self._candidate))
        return Answer(None)

    def _call_with_accepted(self, line: int, callee: Value | None, call: Arguments) -> None:
        if signature := signature_of(callee, self._uses.classes):
            accepted = [name for name in call.keywords if name in signature.names]
            self._uses.call(line, callee, Arguments(0, accepted, False, call.more_keywords))


def both(left: Value | None, right: Value | None) -> Value | None:
    """`left & right`."""
    match left, right:
        case Helper(gates.Gate() as first), Helper(gates.Gate() as second):
            return Helper(first & second)
    return None


def _builds_gate(function: object) -> bool:
    return getattr(function, "__annotations__", {}).get("return") is gates.Gate
