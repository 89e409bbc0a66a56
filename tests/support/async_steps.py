"""A workload in which a step's tokens matter to the next, for devices with async scheduling."""

from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support.engine import counter, scheduler_of
from tests.support.truth import random_prompts

_SAMPLES = {"temperature": 0.8, "seed": 5}
# The device alone can sample the first group, whatever its shapes.
PLAIN = [
    {"temperature": 0},
    {**_SAMPLES, "top_k": 30, "top_p": 0.9, "min_p": 0.02},
    {**_SAMPLES, "repetition_penalty": 3.0, "frequency_penalty": 1.0},
    {"temperature": 0, "stop_token_ids": list(range(1, 512, 4))},  # it ends with a step in flight
    {**_SAMPLES, "top_p": 0.5},
]
SPECIAL = [
    {**_SAMPLES, "logprobs": 2, "prompt_logprobs": 1},
    {"temperature": 0, "min_tokens": 5, "stop_token_ids": list(range(0, 512, 4))},
    {**_SAMPLES, "logit_bias": {7: 9.0}, "presence_penalty": 2.0},
]
GRAMMAR = {**_SAMPLES, "structured_outputs": StructuredOutputsParams(regex="(ab|cd){6}")}


def late_and_preempted(llm, settings):
    """Each request's tokens and finish reason. All are preempted twice, with tokens in flight."""
    core, finished = llm.llm_engine, {}
    waiting = list(
        enumerate(zip(random_prompts(70, 3, 20, 1, 9, 33, 5, 12), settings, strict=False))
    )
    for step in range(500):
        if waiting and step % 2 == 0:
            index, (prompt, own) = waiting.pop(0)
            params = SamplingParams(max_tokens=14, ignore_eos=True, **own)
            core.add_request(str(index), {"prompt_token_ids": prompt}, params)
        if step in (5, 13):
            core.reset_prefix_cache(reset_running_requests=True)
        if core.has_unfinished_requests():
            finished.update({out.request_id: out.outputs[0] for out in core.step() if out.finished})
        if len(finished) == len(settings):
            assert counter(llm, "num_preemptions") >= 2
            return {key: (list(out.token_ids), out.finish_reason) for key, out in finished.items()}
    raise AssertionError("the requests did not finish")


def is_async(llm):
    return type(scheduler_of(llm)).__name__ == "AsyncScheduler"
