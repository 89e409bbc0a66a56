"""Real vLLM engines, in the test's own process or in one that has another device."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from unittest import mock

import psutil
import torch

from tests.support.hub import loadable

_COLLECT_ABOVE_BYTES = 4 * 2**30


@contextmanager
def engine(model, **settings):
    """A `vllm.LLM` whose engine core is in this process, where a test can look inside it."""
    from vllm import LLM, platforms

    from backend_plugin.host.platform import PluginPlatform

    defaults = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 16}
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"), inspect_in_process():
        gc.freeze()  # vLLM collects several times as it starts, half a second each without this
        try:
            llm = LLM(loadable(model), **{**defaults, "disable_log_stats": False, **settings})
        except BaseException:
            _forget_engine()
            raise
        try:
            assert isinstance(platforms.current_platform, PluginPlatform)
            assert llm.llm_engine.vllm_config.parallel_config.worker_cls.startswith(
                "backend_plugin"
            )
            yield llm
        finally:
            # vLLM would unfreeze and walk every imported object, which takes longer than the start.
            with mock.patch("gc.unfreeze"):
                llm.llm_engine.engine_core.shutdown()
            _forget_engine()


def inspect_in_process():
    """vLLM reads each new architecture in a subprocess, to spare CUDA, at ten seconds a time."""
    return mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call())


def _forget_engine():
    from backend_plugin.host.parallel.process_groups import stop_process_groups

    stop_process_groups()
    torch.set_num_threads(1)  # for the test's own arithmetic, beside the other test processes
    if psutil.Process().memory_info().rss > _COLLECT_ABOVE_BYTES:
        gc.unfreeze()
        gc.collect()


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def greedy(max_tokens=12, **settings):
    from vllm import SamplingParams

    defaults = {"temperature": 0, "logprobs": 1, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **{**defaults, **settings})


def generate(llm, prompts, params=None):
    """Prompts are text or token ids."""
    inputs = [p if isinstance(p, str) else {"prompt_token_ids": p} for p in prompts]
    return llm.generate(inputs, params or greedy(), use_tqdm=False)


def generate_staggered(llm, prompts, params=None):
    """One request arrives every second step, so prefills meet decodes."""
    core, waiting, finished = llm.llm_engine, list(enumerate(prompts)), {}
    for step in range(5000):
        if waiting and step % 2 == 0:
            index, prompt = waiting.pop(0)
            core.add_request(f"late-{index}", {"prompt_token_ids": prompt}, params or greedy())
        if core.has_unfinished_requests():
            finished.update({out.request_id: out for out in core.step() if out.finished})
        if len(finished) == len(prompts):
            return [finished[f"late-{index}"] for index in range(len(prompts))]
    raise AssertionError("the requests did not finish")


def chosen_logprobs(completion):
    pairs = zip(completion.token_ids, completion.logprobs, strict=True)
    return [scores[token].logprob for token, scores in pairs]


def assert_same(actual, expected, tolerance=1e-3):
    """The same tokens, with logprobs within `tolerance`."""
    for one, other in zip(actual, expected, strict=True):
        assert list(one.outputs[0].token_ids) == list(other.outputs[0].token_ids)
        scores = zip(*(chosen_logprobs(out.outputs[0]) for out in (one, other)), strict=True)
        assert max(abs(a - b) for a, b in scores) <= tolerance


def on_device(device, function, *arguments, **keywords):
    """Call a function of tests/support on that device. vLLM fixes one per process."""
    if device == os.environ.get("BACKEND_PLUGIN_DEVICE", "cpu"):
        return function(*arguments, **keywords)
    return _process_for(device).submit(function, *arguments, **keywords).result()


@cache
def _process_for(device):
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, _select_device, (device,))


def _select_device(device):
    os.environ["BACKEND_PLUGIN_DEVICE"] = device


def run_once(model, prompts, params=None, **settings):
    """The device's name, and its outputs from a new engine."""
    with engine(model, **settings) as llm:
        return runner_of(llm).device.name, generate(llm, prompts, params)
