"""Turns a ledger into sentences that name the tensors which are missing or do not fit."""

import re
import traceback
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor, nn
from vllm.distributed import GroupCoordinator
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from backend_plugin.core.errors import PluginError
from backend_plugin.host.model.accounting.ledger import Ledger, Shape, Source, Target, View
from backend_plugin.host.model.accounting.shapes import shape_that_fits, shape_that_was_read
from backend_plugin.host.parallel.process_groups import gather

_MOST_LISTED = 12

# What checkpoints call the parts of the layers that vLLM fuses. A model may declare more.
_FUSED_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
}
# Parameters whose names in vLLM are nothing like those in a checkpoint.
_CONTENTS = {
    "w13": "the experts' gate_up_proj",
    "w2": "the experts' down_proj",
    "A": "A_log",
    "draft_id_to_target_id": "d2t",
    "embedding": "embed_tokens",
}
_INDEX = re.compile(r"\.\d+\.")
_LAST_INDEX = re.compile(r"\.\d+\.(?!.*\.\d+\.)")


def checkpoint_error(checkpoint: str, problems: Sequence[str]) -> PluginError:
    lines = "".join(f"\n- {problem}" for problem in _shortened(problems))
    return PluginError(
        f"The checkpoint {checkpoint} does not match its config. Correct the config, or download "
        f"or write the files again.{lines}"
    )


def unfilled_targets(model: nn.Module, ledger: Ledger, declared: Collection[str]) -> list[Target]:
    """Returns the parameters and buffers that the checkpoint has not filled completely.

    `declared` holds the names that the model's `load_weights` returned. A model includes there the
    parameters that it leaves unread on purpose.
    """
    # Most buffers are computed, so one is expected only if another layer loaded the same buffer.
    stored = {_without_indices(target.name) for target in ledger.targets if target.origins}
    return [
        target
        for target in still_in_use(model, ledger.targets)
        if not target.is_full
        and (target.writes or target.name not in declared)
        and (isinstance(target.tensor, nn.Parameter) or _without_indices(target.name) in stored)
        # A loader may also give a parameter another tensor's storage, instead of copying.
        and ledger.targets_of(target.tensor)
    ]


def still_in_use(model: nn.Module, targets: Sequence[Target]) -> list[Target]:
    held = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return [target for target in targets if id(target.tensor) in held]


def explain_unfilled(model: nn.Module, ledger: Ledger, targets: Sequence[Target]) -> list[str]:
    if not targets:
        return []
    filled = {_without_indices(other.name): other for other in ledger.targets if other.is_full}
    fused: dict[str, Sequence[str]] = dict(_FUSED_PARTS)
    for module in model.modules():
        fused.update(getattr(module, "packed_modules_mapping", None) or {})
    return [
        problem
        for target in targets
        for problem in list(_undersized(target))
        or [_lack_of(target, filled.get(_without_indices(target.name)), fused)]
    ]


def oversized_tensors(ledger: Ledger, group: GroupCoordinator) -> list[str]:
    """Describes the checkpoint's tensors that are larger than what all ranks loaded from them.

    Every rank of the group must call this.
    """
    reads: dict[Source, set[View]] = {}
    for of_one_rank in gather(ledger.reads, group):
        for source, views in of_one_rank.items():
            reads.setdefault(source, set()).update(view for view in views if view.nbytes)
    return [
        _misfit(source, shape_that_was_read(source, views))
        for source, views in reads.items()
        if 0 < sum(view.nbytes for view in views) < source.whole.nbytes
    ]


def explain_failure(error: Exception, ledger: Ledger) -> str | None:
    """Names the parameter and the tensor on which a weight loader failed, or returns None.

    vLLM's loaders check shapes with bare assertions, so we look for both in the traceback's frames.
    """
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    tensors = [x for frame in reversed(frames) for x in frame.values() if isinstance(x, Tensor)]
    target = next((target for x in tensors for target in ledger.targets_of(x)), None)
    if target is None:
        return None
    cause = str(error) or type(error).__name__
    for tensor in tensors:
        if source := ledger.source_of(tensor):
            shard = next((x["loaded_shard_id"] for x in frames if "loaded_shard_id" in x), None)
            source, piece = source.traced_back(View.of(tensor))
            expected = shape_that_fits(target, source, piece, shard)
            if expected != source.whole.shape:
                return _misfit(source, expected)
            shape = list(source.stored_shape)
            return f"{source.name}, of shape {shape}, cannot be loaded into {target.name}: {cause}."
    return f"{target.name}, of shape {list(target.whole.shape)}, cannot be loaded: {cause}."


def _misfit(source: Source, expected: Shape) -> str:
    found = f"{source.name} has the shape {list(source.stored_shape)}"
    if source.whole.shape != source.stored_shape:
        found += f", which vLLM rearranges to {list(source.whole.shape)}"
    return f"{found}, but the model expects {list(expected)}."


def _undersized(target: Target) -> Iterator[str]:
    """vLLM pads experts and attention sinks that are too small. Linear layers raise instead."""
    if not isinstance(target.layer, LinearBase):
        for source, piece in target.origins:
            if (expected := shape_that_fits(target, source, piece)) != source.whole.shape:
                yield _misfit(source, expected)


def _lack_of(target: Target, twin: Target | None, fused: dict[str, Sequence[str]]) -> str:
    """`twin` is the same parameter of another layer, which shows what a checkpoint calls it."""
    given = {source.name for source, _ in target.origins}
    names = {other for name in given for other in _with_siblings(name, fused)}
    if isinstance(target.layer, RoutedExperts):
        indices = range(target.whole.shape[0])
        names = {_LAST_INDEX.sub(f".{n}.", x) for x in names if _is_one_expert(x) for n in indices}
    if twin and (index := _INDEX.search(target.name)) and len(_INDEX.findall(target.name)) == 1:
        names |= {_INDEX.sub(index[0], source.name, count=1) for source, _ in twin.origins}
    problem = f"It lacks all or part of {target.name}, of shape {list(target.whole.shape)}"
    if absent := sorted(names - given):
        return f"{problem}: there is no {', '.join(_shortened(absent))}."
    if given:
        shapes = {f"{source.name} {list(source.stored_shape)}" for source, _ in target.origins}
        return f"{problem}: there is only {', '.join(_shortened(sorted(shapes)))}."
    layer, attribute = ("", *target.name.split("."))[-2:]
    stem = attribute.removesuffix("_weight").removesuffix("_bias")
    if role := _CONTENTS.get(stem) or _CONTENTS.get(layer):
        return f"{problem}, which holds {role}."
    if len(parts := fused.get(layer, ())) > 1:
        return f"{problem}, which holds {', '.join(parts)}."
    return f"{problem}."


def _with_siblings(name: str, fused: dict[str, Sequence[str]]) -> Iterator[str]:
    yield name
    for parts in fused.values():
        for part in set(parts) & set(name.split(".")):
            yield from (name.replace(f"{part}.", f"{other}.") for other in parts)


def _is_one_expert(name: str) -> bool:
    return re.search(r"experts\.\d+\.", name) is not None


def _without_indices(name: str) -> str:
    return _INDEX.sub("..", name)


def _shortened(items: Sequence[str]) -> list[str]:
    distinct = list(dict.fromkeys(items))
    rest = len(distinct) - _MOST_LISTED
    return distinct[:_MOST_LISTED] + ([f"and {rest} more"] if rest > 0 else [])
