"""A replayed pass gives what the function gives, or else the function keeps being called."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from backend_plugin.core.ops import Activation
from backend_plugin.devices.cpu.extension import load_extension
from backend_plugin.devices.cpu.ops import CpuOps
from backend_plugin.devices.cpu.replay.program import SHORT_PASS_TOKENS
from backend_plugin.devices.cpu.replay.replayer import PASSES_BEFORE_RECORDING, CpuReplayer
from tests.support.numerics import assert_same_bits, random_tensor

OPS = CpuOps(torch.ops.backend_plugin)
TABLE = OPS.prepare_linear(random_tensor(600, 256, dtype=torch.float32), None)
WEIGHT = OPS.prepare_linear(random_tensor(512, 256, dtype=torch.float32, scale=0.1), None)
PASSES = PASSES_BEFORE_RECORDING + 4


def layers(ids):
    x = OPS.weight_rows(TABLE, ids)
    residual = x.clone()
    for _ in range(4):
        x = OPS.linear(OPS.rms_norm(x, None, 1e-5, residual), WEIGHT)
        x = OPS.gated_activation(x, Activation.SILU)
    return x


def calls_in(function, passes=PASSES, tokens=3, plan=lambda step: ()):
    """In how many passes `function` ran on their tokens. Every output is checked at the end."""
    replayer, calls = CpuReplayer(load_extension()), []
    counts = tokens if isinstance(tokens, list) else [tokens] * passes
    steps = [((torch.arange(n) * 7 + step) % 600, plan(step)) for step, n in enumerate(counts)]
    with torch.inference_mode():
        outputs = [
            replayer.run(
                lambda inputs, ids=ids, plans=plans: calls.append(
                    len(inputs["input_ids"]) == len(ids)
                )
                or function(inputs["input_ids"], *plans),
                {"input_ids": ids, "other": None},
                plans,
            )
            for ids, plans in steps
        ]
        for (ids, plans), output in zip(steps, outputs, strict=True):
            assert_same_bits(output, function(ids, *plans))
    return sum(calls)


def with_views(ids):
    x = layers(ids)
    first, second = x.chunk(2, 1)
    first.mul_(second.flip(0))
    x.unsqueeze_(0)
    return x[0].T.contiguous(), [second.view(torch.int32), x.to(x.dtype), ids]


def with_a_literal(ids):
    total = torch.tensor([1.0])
    total += layers(ids).sum()
    return total


def with_torch_between(ids):
    values, indices = layers(ids).topk(5)
    zeros = torch.zeros(len(ids), 256).scatter_(1, indices, values)
    return OPS.linear(torch.nn.functional.layer_norm(zeros, [256]), WEIGHT)[:, indices[0]]


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("function", [layers, with_views, with_a_literal, with_torch_between])
def test_python_drops_out(function, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert calls_in(function) == PASSES_BEFORE_RECORDING + 1
    finally:
        torch.set_num_threads(before)


def test_a_plan_may_change_its_shape():
    def write(ids, plan):
        cache, out = torch.zeros(9, 1, 16, 256), torch.empty(3, 1, 128)
        key, value = layers(ids)[:, None].chunk(2, 2)
        OPS.write_kv_cache(cache, key, value, plan)
        OPS.paged_attention(out, value, cache, plan, SimpleNamespace(**options))
        return out

    def plan(step):
        requests = 1 + step % 2 * 2
        table = torch.arange(requests, dtype=torch.int32)[:, None].repeat(1, 1 + step)
        tensors = SimpleNamespace(
            block_table=table,
            slots=torch.arange(3) * (1 if requests == 1 else 16),
            query_starts=torch.arange(0, 4, 3 // requests, dtype=torch.int32),
            seq_lens=torch.full((requests,), 3 // requests, dtype=torch.int32),
        )
        return [tensors]

    options = {"scale": 0.1, "window": 0, "soft_cap": 0.0, "sinks": None, "alibi_slopes": None}
    assert calls_in(write, plan=plan) == PASSES_BEFORE_RECORDING + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda ids: layers(ids) * ids[0].item(),
        lambda ids: layers(ids) * ids.tolist()[0],
        lambda ids: layers(ids) * float(ids.numpy()[0]),
        lambda ids: layers(ids) if ids[0] % 2 else -layers(ids),
        lambda ids: layers(ids)[:, : ids[0]],
        lambda ids: layers(ids)[ids % 2 == 0],
        lambda ids: torch.where(ids % 2 == 0)[0],
        lambda ids: ids.repeat_interleave(ids),
        lambda ids: layers(ids).tensor_split(ids[:1], 1)[0],
        lambda ids: layers(ids).narrow(1, ids[0], 4),
        lambda ids: ids + torch.randint(9, [3], generator=torch.Generator().manual_seed(0)),
        lambda ids: {"hidden": layers(ids)},
    ],
)
def test_a_pass_that_depends_on_values_is_never_replayed(function):
    assert calls_in(function) == PASSES


def test_a_pass_that_computes_with_its_plan_is_never_replayed():
    def plan(step):
        return [SimpleNamespace(slots=torch.arange(3 + step))]

    assert calls_in(lambda ids, plan: ids + plan.slots[-3:], plan=plan) == PASSES


@pytest.mark.parametrize(
    "size_of", [len, torch.numel, lambda x: x.shape[0], lambda x: x.size(0), lambda x: x.numel()]
)
def test_a_pass_that_reads_a_shape_in_its_metadata_is_never_replayed(size_of):
    def metadata(step):
        return [SimpleNamespace(slots=torch.arange(3 + step))]

    assert calls_in(lambda ids, own: ids + size_of(own.slots), plan=metadata) == PASSES


COUNTS = [5] * PASSES + [2, 3, 64, 65, 66, 7, 257, 256, 5, 600]


@pytest.mark.parametrize("function", [layers, with_views, with_a_literal, with_torch_between])
def test_one_recording_serves_any_number_of_tokens(function):
    assert calls_in(function, tokens=[n for n in COUNTS if n not in (65, 257)]) == 4


@pytest.mark.parametrize("first", [2, 4, 65, 200])
def test_the_recorded_pass_may_have_any_number_of_tokens(first):
    def with_its_count(ids):
        return layers(ids).T.contiguous()[:, 1:] * torch.arange(len(ids) - 1)

    assert calls_in(with_its_count, tokens=[first] * PASSES + [3, 9, 130]) == 4


STORE = torch.zeros(600, 256)


@pytest.mark.parametrize(
    "function",
    [
        lambda ids: layers(ids) if len(ids) < 7 else -layers(ids),
        lambda ids: layers(ids) if len(ids) > 2 else -layers(ids),
        lambda ids: layers(ids) if len(ids) % 2 else -layers(ids),
        lambda ids: layers(ids) / float(len(ids)),
        lambda ids: layers(ids) * torch.tensor(len(ids)),
        lambda ids: torch.nn.functional.pad(layers(ids), (0, 0, 0, -len(ids) % 8)),
        lambda ids: ids[:, None] * ids,
        lambda ids: STORE[: len(ids)].copy_(layers(ids)) + 1,
    ],
)
def test_a_pass_that_is_not_linear_in_its_tokens_is_recorded_for_each_short_count(function):
    counts = [5, 2, 8, SHORT_PASS_TOKENS + 2]
    calls = calls_in(function, tokens=[count for count in counts for _ in range(PASSES)])
    assert calls == 3 * (PASSES_BEFORE_RECORDING + 1) + PASSES


def test_a_branch_among_long_passes_leaves_the_shorter_ones_replayed():
    def forward(ids):
        return layers(ids) if len(ids) < 200 else -layers(ids)

    assert calls_in(forward, tokens=[5] * PASSES + [100, 210, 120, 300, 9]) == 4 + 2


def test_dry_passes_change_nothing_that_outlives_them():
    count, residual = torch.zeros(1), torch.zeros(1, 256)

    def forward(inputs):
        count.add_(1)
        OPS.rms_norm(torch.ones(1, 256), None, 1e-5, residual)
        return layers(inputs["input_ids"])

    replayer = CpuReplayer(load_extension())
    for tokens in COUNTS:
        replayer.run(forward, {"input_ids": torch.arange(tokens)}, [])
    assert len(replayer.programs) == 1
    assert count == len(COUNTS)
    assert (residual == len(COUNTS)).all()


def test_layers_share_their_memory_and_errors_reach_the_caller():
    replayer = CpuReplayer(load_extension())

    def run(token):
        return replayer.run(
            lambda i: layers(i["input_ids"]), {"input_ids": torch.tensor([token])}, []
        )

    for _ in range(PASSES):
        run(1)
    (program,) = replayer.programs.values()
    assert len(set(program.layout.offsets.values())) <= 5
    with pytest.raises(ValueError, match="index 600 is outside the weight's 600 rows"):
        run(600)
    assert_same_bits(run(2), layers(torch.tensor([2])))


def run_with_flags(flags):
    """The replayer, and how often a forward that branches on its flag was called."""
    replayer, calls = CpuReplayer(load_extension()), []

    def forward(inputs):
        x = layers(inputs["input_ids"])
        return x + 1 if inputs["flag"] is True else x * 2 if inputs["flag"] else -x

    with torch.inference_mode():
        for step, flag in enumerate(flags):
            inputs = {"input_ids": torch.tensor([step % 600]), "flag": flag}
            output = replayer.run(lambda given: calls.append(1) or forward(given), inputs, [])
            assert_same_bits(output, forward(inputs))
    return replayer, len(calls)


def test_each_value_of_a_flag_has_its_own_recording():
    flags = [True, False, 1, None, "on", (1, "a"), Activation.GELU]
    _, calls = run_with_flags(flags * PASSES)
    assert calls == len(flags) * (PASSES_BEFORE_RECORDING + 1)


def test_an_input_that_can_change_unseen_is_never_replayed():
    class Switch:
        turns = 0

        def __bool__(self):
            return self.turns % 2 == 1

    def turning(switch):
        for switch.turns in range(PASSES):
            yield switch

    assert run_with_flags(turning(Switch()))[1] == PASSES
    assert run_with_flags([[1]] * PASSES)[1] == PASSES


def test_ever_new_flags_do_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr("backend_plugin.devices.cpu.replay.replayer.MAX_KEYS", 3)
    replayer, _ = run_with_flags([flag for flag in range(6) for _ in range(PASSES)])
    assert len(replayer.programs) == 3


@pytest.mark.parametrize(("reads", "calls"), [(True, PASSES), (False, PASSES_BEFORE_RECORDING + 1)])
def test_a_pass_that_reads_python_values_of_its_metadata_is_never_replayed(reads, calls):
    @dataclass(frozen=True)
    class Metadata:
        slots: torch.Tensor
        longest: int

    def forward(ids, metadata):
        assert isinstance(metadata, Metadata)
        return layers(ids) * (metadata.longest if reads else metadata.slots.dim())

    assert calls_in(forward, plan=lambda step: [Metadata(torch.arange(3), step)]) == calls
