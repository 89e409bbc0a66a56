"""Finds the functions of ours that only dead branches call."""

import ast
from collections.abc import Iterable

from backend_plugin.compat.drift.syntax import last_name
from backend_plugin.compat.drift.values import FunctionNode


def unreachable_lines(
    trees: dict[str, ast.Module], dead: Iterable[ast.AST]
) -> set[tuple[str, int]]:
    """The file and line number of each line in those functions.

    Calls are matched by name alone, so any live use of the same name keeps a function alive.
    """
    dead = set(dead)
    lines: set[tuple[str, int]] = set()
    while True:
        from_dead = {last_name(part) for node in dead for part in ast.walk(node)}
        from_live: set[str] = set()
        functions = []
        for file, tree in trees.items():
            pending: list[ast.AST] = [tree]
            while pending:
                if (node := pending.pop()) in dead:
                    continue
                from_live.add(last_name(node))
                # vLLM may be what calls a public method.
                if isinstance(node, FunctionNode) and (node in tree.body or _is_private(node.name)):
                    functions.append((file, node))
                pending += ast.iter_child_nodes(node)
        unreached = from_dead - from_live
        if not (found := [(file, node) for file, node in functions if node.name in unreached]):
            return lines
        for file, node in found:
            dead.add(node)
            lines.update((file, n) for n in range(node.lineno, (node.end_lineno or 0) + 1))


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")
