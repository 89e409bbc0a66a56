"""Reports a step's result in vLLM's types."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from backend_plugin.host.probes import has_symbol
from backend_plugin.runner.request import Work
from backend_plugin.runner.step import StepResult

_WANTS_INDEX = has_symbol("vllm.v1.outputs:ModelRunnerOutput.req_id_to_index")


def runner_output(batch: Sequence[Work], result: StepResult) -> ModelRunnerOutput:
    ids = [work.request.id for work in batch]
    logprobs = None
    if result.logprobs is not None:
        first_rows = list(accumulate(map(len, result.token_ids), initial=0))
        logprobs = LogprobsLists(*result.logprobs, first_rows)
    index = {"req_id_to_index": {id_: i for i, id_ in enumerate(ids)}} if _WANTS_INDEX else {}
    return ModelRunnerOutput(
        req_ids=ids,
        sampled_token_ids=result.token_ids,
        logprobs=logprobs,
        prompt_logprobs_dict={
            request_id: LogprobsTensors(*map(torch.from_numpy, arrays))
            for request_id, arrays in result.prompt_logprobs.items()
        },
        **index,
    )
