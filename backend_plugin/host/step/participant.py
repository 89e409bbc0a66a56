"""The interface of whatever acts around the model in each step, such as media or a KV connector."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from backend_plugin.core.plan import StepPlan
from backend_plugin.runner.cross_attention import EncoderKeys
from backend_plugin.runner.request import Work


@dataclass
class PassInputs:
    """Everything that one forward pass of the target model may depend on, beside its caches.

    A replay does not run the model's Python. It binds the tensors given here anew in each pass,
    and keeps one recording for each combination of the other values. State that a participant
    leaves anywhere else, such as a flag on a layer, stays as it was when the pass was recorded.
    """

    batch: Sequence[Work]
    plan: StepPlan
    # Why each failed request of the step has failed, by its id. A participant may add to it: the
    # request still runs to the end of the step, and then ends with that error.
    failures: dict[str, str]
    arguments: dict[str, Any]  # the model's keyword arguments
    # For layers, which find these by name in `get_forward_context().additional_kwargs`.
    side_inputs: dict[str, Tensor | Hashable] = field(default_factory=dict)
    encoder_keys: EncoderKeys | None = None  # for a model with cross-attention


class Participant:
    """The model runner calls these methods in the order below. Each does nothing by default."""

    def warm_up(self) -> None:
        """Once, at start-up. Trial passes then call `before_pass` and `after_pass` with no step."""

    def begin_step(self, step: SchedulerOutput) -> None:
        """Nothing has written to the step's blocks yet, and some may have a new owner."""

    def blocks_ready(self, step: SchedulerOutput) -> None:
        """New blocks are zeroed and shared ones are copied, so the cache may be written."""

    def before_pass(self, inputs: PassInputs) -> None:
        """Add to the inputs. A step without tokens has no pass, and a padded one has several."""

    def after_pass(self, inputs: PassInputs) -> None:
        """The model has run, and this pipeline stage has not yet sent its output on."""

    def end_step(self, step: SchedulerOutput, output: ModelRunnerOutput) -> ModelRunnerOutput:
        """Returns the output with any additions. Copy it first, since vLLM shares the empty one."""
        return output
