"""Generation's part in vLLM's async scheduling."""

from collections.abc import Callable

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from backend_plugin.host.step.participant import Participant, PassInputs
from backend_plugin.runner.in_flight import TokensInFlight


class AwaitedTokens(Participant):
    """It comes before any participant that reads the pass's tokens."""

    def __init__(self, in_flight: TokensInFlight) -> None:
        self._in_flight = in_flight

    def before_pass(self, inputs: PassInputs) -> None:
        known = inputs.arguments["input_ids"]
        inputs.arguments["input_ids"] = self._in_flight.fill(known, inputs.batch, inputs.plan)


class LaterOutput(AsyncModelRunnerOutput):
    """vLLM asks for the output once it has started the next step, and maybe on another thread."""

    def __init__(self, wait_for_output: Callable[[], ModelRunnerOutput]) -> None:
        self._wait_for_output = wait_for_output

    def get_output(self) -> ModelRunnerOutput:
        return self._wait_for_output()

    def get_kv_connector_output(self) -> None:
        """Async scheduling is off beside a KV connector."""
