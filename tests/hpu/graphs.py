"""Checks the graphs that AOTAutograd hands to Intel's backend.

AOTAutograd turns a write into an `index_copy` that returns a whole new cache, and a `copy_` of that
into the old one. The backend turns the pair back into `index_copy_` only if nothing else in the
graph uses the old cache, and if that is the graph's own input and not a view of one.
"""

from contextlib import contextmanager

import torch

from tests.support.engine import runner_of

aten = torch.ops.aten


@contextmanager
def recording_graphs():
    """A list that fills with each graph, and with the storage that each of its inputs has."""
    from habana_frameworks.torch.compiler import observers

    graphs = []

    def record(graph, inputs):
        nodes = graph.find_nodes(op="placeholder")
        pairs = [(node, x) for node, x in zip(nodes, inputs, strict=True) if torch.is_tensor(x)]
        graphs.append((graph, {node: x.untyped_storage().data_ptr() for node, x in pairs}))

    torch.compiler.reset()
    observers.append(record)
    try:
        yield graphs
    finally:
        observers.remove(record)


def targets_in(graphs):
    return {node.target for graph, _ in graphs for node in graph.nodes}


def assert_caches_stay_in_place(llm, graphs):
    caches = {x.untyped_storage().data_ptr() for x in runner_of(llm).cache.tensors}
    assert graphs
    for _, storages in graphs:
        inputs = [node for node, storage in storages.items() if storage in caches]
        assert len({storages[node] for node in inputs}) == len(inputs), "a cache has an alias"
        assert sum(map(_is_written_in_place, inputs)) > 0


def _is_written_in_place(cache):
    users = {user.target: user for user in cache.users}
    if aten.copy_.default not in users:
        _assert_only_gathered(cache.users)
        return False
    assert [user.target for user in cache.users] == [aten.index_copy.default, aten.copy_.default]
    written, store = users.values()
    assert store.args == (cache, written)
    _assert_only_gathered(written.users.keys() - {store})
    return True


def _assert_only_gathered(users):
    for user in users:
        if user.target != aten.index_select.default:
            assert user.target == aten.view.default, f"{user.target} takes a whole cache"
            _assert_only_gathered(user.users)
