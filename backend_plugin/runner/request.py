"""What the worker remembers about a request between steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from backend_plugin.core.plan import Phase
from backend_plugin.runner.sampling.prompt_logprobs import PromptLogprobs
from backend_plugin.runner.sampling.rules import LogitRules
from backend_plugin.runner.sampling.settings import SamplingSettings

_UNKNOWN = -1


@dataclass(eq=False)
class Request:
    id: str
    token_ids: list[int]  # the prompt, then everything sampled
    prompt_len: int
    sampling: SamplingSettings
    block_ids: list[list[int]]  # per cache group
    computed: int = 0  # leading tokens whose keys and values are cached
    # The states that the last step kept, as blocks by (recurrent group, tokens seen).
    state_slots: dict[tuple[int, int], int] = field(default_factory=dict)
    rules: LogitRules = field(init=False)
    prompt_logprobs: PromptLogprobs | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.rules = LogitRules(self.sampling, self.token_ids[: self.prompt_len])
        self._collect_prompt_logprobs()

    @property
    def output_len(self) -> int:
        return len(self.token_ids) - self.prompt_len

    def follow_scheduler(self, output_len: int, next_tokens: Sequence[int]) -> None:
        """In a pipeline, take the length and the tokens from `computed` on from the scheduler.

        An earlier stage does not sample. It learns a token only when it is to compute it, and so
        never learns accepted drafts. The last stage can be ahead: the scheduler may drop the output
        of a step whose request it has preempted meanwhile.
        """
        missing = output_len - self.output_len
        self.token_ids += [_UNKNOWN] * missing
        if missing < 0:
            del self.token_ids[missing:]
            self._collect_prompt_logprobs()
        self.token_ids[self.computed : self.computed + len(next_tokens)] = next_tokens

    def _collect_prompt_logprobs(self) -> None:
        # They are reported with the first token, so a resumed request has had them.
        if self.sampling.prompt_logprobs is not None and self.output_len == 0:
            self.prompt_logprobs = PromptLogprobs(self.token_ids[:], self.sampling.prompt_logprobs)


class Work:
    """One request's part in a step: `count` tokens from its first uncomputed one.

    It describes the step as scheduled, even after sampling has added tokens to the request.
    """

    def __init__(
        self, request: Request, count: int, drafts: Sequence[int] = (), placeholders: int = 0
    ) -> None:
        self.request, self.count = request, count
        self.drafts = drafts  # the last of those tokens, if any are guesses
        self.placeholders = placeholders  # further drafts that were scheduled without a token
        self.end = request.computed + count
        self.token_ids = [*request.token_ids[request.computed : self.end - len(drafts)], *drafts]
        # Whether the step reaches the end of the known tokens, and so yields a new one.
        self.samples = self.end >= len(request.token_ids)
        if drafts:
            self.phase = Phase.VERIFY
        elif request.output_len > 0 and request.computed == len(request.token_ids) - 1:
            self.phase = Phase.DECODE
        else:
            self.phase = Phase.CHUNK if request.computed else Phase.PREFILL

    def valid_count(self, new_tokens: Sequence[int]) -> int:
        """How many of the step's tokens stand, given those that it yielded."""
        return self.count - len(self.drafts) + max(len(new_tokens) - 1, 0)
