"""Reports a step's result in vLLM's types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from backend_plugin.compat.probes import has_symbol
from backend_plugin.runner.request import Work
from backend_plugin.runner.step import StepResult

_WANTS_INDEX = has_symbol("vllm.v1.outputs:ModelRunnerOutput.req_id_to_index")
_TAKES_DRAFT_COUNTS = has_symbol("vllm.v1.outputs:ModelRunnerOutput.num_drafted_tokens_per_req")


@dataclass
class DraftedOutput(ModelRunnerOutput):
    """A step's output with two additions, both by request id, that our scheduler patches read."""

    # The next step's drafts, for patches/pipeline_drafts.py.
    drafts: dict[str, list[int]] = field(default_factory=dict)
    # Why each failed request has failed, for patches/requests_fail_alone.py.
    failures: dict[str, str] = field(default_factory=dict)


def index_field(ids: Sequence[str]) -> dict[str, Any]:
    """The argument that gives each request's place in an output, on releases that take one."""
    if not _WANTS_INDEX:
        return {}
    return {"req_id_to_index": {id_: index for index, id_ in enumerate(ids)}}


def runner_output(
    batch: Sequence[Work],
    result: StepResult,
    drafts: dict[str, list[int]] | None = None,
    failures: dict[str, str] | None = None,
) -> ModelRunnerOutput:
    ids = [work.request.id for work in batch]
    logprobs = None
    if result.logprobs is not None:
        first_rows = list(accumulate(map(len, result.token_ids), initial=0))
        logprobs = LogprobsLists(*result.logprobs, first_rows)
    by_release = index_field(ids)
    if _TAKES_DRAFT_COUNTS and any(work.placeholders for work in batch):
        # Otherwise the metrics would count placeholders as rejected drafts.
        counts = [len(work.drafts) for work in batch]
        by_release.update(num_drafted_tokens_per_req=counts, num_verified_tokens_per_req=counts)
    output_class: Callable[..., ModelRunnerOutput] = ModelRunnerOutput
    if drafts or failures:
        output_class = partial(DraftedOutput, drafts=drafts or {}, failures=failures or {})
    return output_class(
        req_ids=ids,
        sampled_token_ids=result.token_ids,
        logprobs=logprobs,
        num_nans_in_logits=result.nans or None,
        prompt_logprobs_dict={
            request_id: LogprobsTensors(*map(torch.from_numpy, arrays))
            for request_id, arrays in result.prompt_logprobs.items()
        },
        prompt_token_id_logprobs_dict=result.candidate_scores,
        **by_release,
    )
