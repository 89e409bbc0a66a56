"""Finding the stack, choosing a card and sizing the cache."""

import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

from backend_plugin.conformance.suite import run_case
from backend_plugin.conformance.whole_model import whole_model_case
from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import logger
from backend_plugin.devices.catalog import choose_device
from backend_plugin.devices.hpu import vendor
from backend_plugin.devices.hpu.placement import place_rank
from backend_plugin.host.parallel.process_groups import stop_process_groups
from tests.support.checkpoints import read_tensors
from tests.support.conformance import conformance_failures
from tests.support.engine import inspect_in_process, runner_of
from tests.support.scenarios import small_engine
from tests.support.tiny_models import tiny_model

ONE_BUCKET = {"additional_config": {"bucket_growth": 1000}, "enforce_eager": True}
ASK = """
import sys
from backend_plugin.devices.hpu import vendor
print(vendor.diagnose(), vendor.detect(), {"torch", "vllm"} & set(sys.modules), sep="\\n")
vendor.Bridge()
"""


def ask_with_install(folder, sources):
    """In a process that has these files of the vendor's, and not the stand-in."""
    for name, source in sources.items():
        (path := folder / "habana_frameworks/torch" / name).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(source)
    others = [x for x in os.environ["PYTHONPATH"].split(os.pathsep) if not x.endswith("stand_in")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *others])}
    run = subprocess.run(
        [sys.executable, "-c", ASK], env=environment, capture_output=True, text=True
    )
    problems, detected, imported = run.stdout.splitlines()
    assert imported == "set()"
    return problems, detected == "True", run.stderr.splitlines()[-1]


def test_without_the_stack(tmp_path):
    problems, detected, error = ask_with_install(tmp_path, {})
    assert (problems, detected) == ("[]", False)
    assert re.search("PluginError: .* needs habana_frameworks.*Intel's installer", error)


def test_with_a_stack_for_another_torch(tmp_path):
    sources = {"__init__.py": "raise AssertionError('built for torch 2.11')"}
    problems, detected, error = ask_with_install(tmp_path, sources)
    assert detected
    for text in (problems, error):
        assert re.search(r"beside torch 2\..*built for torch 2.11.*AUTOLOAD=0", text)


def test_with_a_stack_and_no_card(tmp_path):
    problems, detected, _ = ask_with_install(
        tmp_path, {"hpu.py": "def is_available(): return False"}
    )
    assert not detected
    assert "hl-smi" in problems


def test_the_device_stops_without_the_stack_or_a_card(monkeypatch, device):
    monkeypatch.setattr("habana_frameworks.torch.hpu.is_available", lambda: False)
    with pytest.raises(PluginError, match="finds no Gaudi card"):
        type(device)()
    monkeypatch.setitem(sys.modules, "habana_frameworks", None)
    with pytest.raises(PluginError, match="needs habana_frameworks"):
        type(device)()


def test_a_card_is_detected_and_left_to_the_worker(monkeypatch, device, calls):
    from vllm import platforms
    from vllm.engine.arg_utils import EngineArgs

    monkeypatch.delenv("BACKEND_PLUGIN_DEVICE", raising=False)
    monkeypatch.setattr(device, "started", False)
    assert choose_device().name == type(device)().name == "hpu"
    EngineArgs.get_batch_defaults(1)
    assert calls["take_card"] == 0
    assert platforms.current_platform.device_control_env_var == "HABANA_VISIBLE_MODULES"


def test_lazy_mode_sets_what_collectives_need(monkeypatch, device):
    with mock.patch.dict(os.environ, PT_HPU_LAZY_MODE="1"):
        assert type(device)().describe()["mode"] == "lazy"
        assert os.environ["PT_HPU_ENABLE_LAZY_COLLECTIVES"] == "true"
        assert os.environ["PT_HPU_WEIGHT_SHARING"] == "0"


@pytest.mark.parametrize(
    ("variables", "rank", "ranks", "assigned", "module"),
    [
        ({}, 0, 1, (), None),
        ({vendor.VISIBLE_MODULES: "6,3"}, 0, 1, (), "6"),
        ({vendor.VISIBLE_MODULES: "6,3", vendor.MODULE_ID: "3"}, 0, 1, (), "3"),
        ({}, 1, 2, (), "1"),
        ({vendor.VISIBLE_MODULES: "6, 3"}, 1, 2, (), "3"),
        ({vendor.VISIBLE_MODULES: "6,3"}, 0, 1, (3,), "3"),
        ({vendor.MODULE_ID: "5"}, 0, 1, (), "5"),
    ],
)
def test_a_rank_gets_its_card(variables, rank, ranks, assigned, module):
    with mock.patch.dict(os.environ, variables):
        place_rank(rank, ranks, 2, assigned)
        assert os.environ.get("HLS_MODULE_ID") == module


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({vendor.VISIBLE_MODULES: "4"}, "only 1 can be seen"),
        ({vendor.VISIBLE_MODULES: "4,4"}, "distinct module ids"),
        ({vendor.VISIBLE_MODULES: "0,a"}, "distinct module ids"),
        ({vendor.MODULE_ID: "0"}, "HLS_MODULE_ID=0 would keep"),
    ],
)
def test_a_rank_without_a_card_of_its_own_is_refused(variables, message):
    with mock.patch.dict(os.environ, variables), pytest.raises(PluginError, match=message):
        place_rank(1, 2, 2)


def test_an_assigned_card_that_is_hidden_is_refused(monkeypatch):
    monkeypatch.setenv(vendor.VISIBLE_MODULES, "3")
    with pytest.raises(PluginError, match="hides it"):
        place_rank(0, 2, 2, (2, 3))


def test_one_rank_may_not_name_a_hidden_card(monkeypatch):
    monkeypatch.setenv(vendor.VISIBLE_MODULES, "3")
    monkeypatch.setenv(vendor.MODULE_ID, "2")
    with pytest.raises(PluginError, match="hides it"):
        place_rank(0, 1, 2)


def test_lazy_mode_waits_for_each_tensor_that_it_loads(lazy, calls):
    model = tiny_model("llama")
    with small_engine(model, **ONE_BUCKET):
        assert calls["synchronize"] >= len([name for name in read_tensors(model) if "proj" in name])


def test_the_conformance_suite_passes(device):
    assert conformance_failures(device) == {}


def test_a_fence_submits_pending_work_and_any_thread_can_wait_for_it(lazy, device, calls):
    wait = device.fence()
    event = wait.__self__
    assert (event.steps_covered, event.waited) == (1, False)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(wait).result()
    assert event.waited


def test_the_cache_leaves_room_for_the_measured_peak(monkeypatch, device):
    from habana_frameworks.torch.hpu import memory

    def cache_bytes(peak):
        monkeypatch.setattr(memory, "peak_of_a_pass", peak)
        share = (memory.in_use + 5 * 2**20) / memory.total
        with small_engine(
            tiny_model("llama"), gpu_memory_utilization=share, max_num_seqs=56, **ONE_BUCKET
        ) as llm:
            return sum(tensor.nbytes for tensor in runner_of(llm).cache.tensors)

    assert cache_bytes(0) - cache_bytes(2**20) == 2**20
    with pytest.raises(PluginError, match="One request of 256 tokens needs"):
        cache_bytes(5 * 2**20)


def test_warm_up_shows_its_progress(monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    with small_engine(tiny_model("llama"), dtype="bfloat16", **ONE_BUCKET):
        assert [line for line in lines if line.startswith("Warm-up of the model,")] == [
            "Warm-up of the model, 1 of 3: prefill of 64 tokens over 16 blocks.",
            "Warm-up of the model, 2 of 3: prefill of 64 tokens over 0 blocks.",
            "Warm-up of the model, 3 of 3: decode of 16 tokens over 256 blocks.",
        ]


def test_a_device_that_pads_nothing_refuses_the_option(monkeypatch, device):
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, static_shapes=False))
    with (
        pytest.raises(PluginError, match="bucket_growth on the"),
        small_engine(tiny_model("llama"), **ONE_BUCKET),
    ):
        pass


def test_selftest_serves_a_model_on_the_padded_and_compiled_path(device, calls):
    case = whole_model_case(device.capabilities)
    with mock.patch.dict(os.environ), inspect_in_process():
        outcome = run_case(case, device, torch.bfloat16)
    stop_process_groups()
    assert outcome.passed, outcome.detail
    assert case.name == "a tiny Qwen3-MoE, padded, async"
    assert calls["compile"] > 0
