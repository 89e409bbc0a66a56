"""Tells the client of a failed pooling request why it has failed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from backend_plugin.compat.probes import has_parameter
from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput, RequestState

_TARGET = "vllm.v1.engine.output_processor:OutputProcessor.process_outputs"


def _with_pooling_errors(
    process: Callable[..., "OutputProcessorOutput"],
) -> Callable[..., "OutputProcessorOutput"]:
    def process_with_errors(
        self: "OutputProcessor",
        engine_core_outputs: "list[EngineCoreOutput]",
        *args: Any,
        **kwargs: Any,
    ) -> "OutputProcessorOutput":
        failed = []
        for output in engine_core_outputs:
            # Only `requests_fail_alone` ends a pooling request with a reason and no result.
            if isinstance(output.stop_reason, str) and output.pooling_output is None:
                state = self.request_states.get(output.request_id)
                if state is not None and state.detokenizer is None:
                    import torch

                    output.pooling_output = torch.empty(0)
                    failed.append((state, output.stop_reason))
        processed = process(self, engine_core_outputs, *args, **kwargs)
        for state, reason in failed:
            _report(state, reason, processed)
        return processed

    return process_with_errors


def _report(state: "RequestState", reason: str, processed: "OutputProcessorOutput") -> None:
    """A server answers with HTTP 400. `LLM` sets the output's `error`, or raises if it has none."""
    from vllm.exceptions import VLLMValidationError

    if state.queue is not None:
        state.queue.put(VLLMValidationError(reason))
    elif has_parameter("vllm.outputs:PoolingRequestOutput.__init__", "error"):
        from vllm.outputs import RequestError

        for output in processed.request_outputs:
            if output.request_id == state.external_req_id:
                output.error = RequestError(code="validation_error", message=reason)
    else:
        raise VLLMValidationError(reason)


PATCH = Patch(
    name="pooling_requests_fail_alone",
    reason=(
        "vLLM's front end takes a request that ends without a pooled output for a generation, and "
        "stops at an assertion, with every other request."
    ),
    remove_when="vLLM's output processor reports any error of a pooling request.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/engine/output_processor.py",
    gate=symbol_exists(_TARGET),
    replacements=(
        Replacement(_TARGET, ("self", "engine_core_outputs", "*"), _with_pooling_errors),
    ),
)
