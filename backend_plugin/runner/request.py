"""What the worker remembers about a request between steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from backend_plugin.core.plan import Phase
from backend_plugin.runner.sampling.prompt_logprobs import PromptLogprobs
from backend_plugin.runner.sampling.rules import LogitRules
from backend_plugin.runner.sampling.settings import SamplingSettings


@dataclass(eq=False)
class Request:
    id: str
    token_ids: list[int]  # the prompt, then everything sampled
    prompt_len: int
    sampling: SamplingSettings
    block_ids: list[list[int]]  # per cache group
    computed: int = 0  # leading tokens whose keys and values are cached
    # Per recurrent group, the block with the state after those tokens. Empty until a step has run.
    state_slots: dict[int, int] = field(default_factory=dict)
    rules: LogitRules = field(init=False)
    prompt_logprobs: PromptLogprobs | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        prompt = self.token_ids[: self.prompt_len]
        self.rules = LogitRules(self.sampling, prompt)
        # They are reported with the first token, so a resumed request has had them.
        if self.sampling.prompt_logprobs is not None and self.output_len == 0:
            self.prompt_logprobs = PromptLogprobs(prompt, self.sampling.prompt_logprobs)

    @property
    def output_len(self) -> int:
        return len(self.token_ids) - self.prompt_len


@dataclass(frozen=True)
class Work:
    """One request's part in a step: `count` tokens from its first uncomputed one."""

    request: Request
    count: int
    drafts: Sequence[int] = ()  # the last of those tokens, if any are guesses
    placeholders: int = 0  # drafts that the scheduler made room for but had no token for

    @property
    def end(self) -> int:
        return self.request.computed + self.count

    @property
    def token_ids(self) -> list[int]:
        known = self.request.token_ids[self.request.computed : self.end - len(self.drafts)]
        return [*known, *self.drafts]

    @property
    def samples(self) -> bool:
        """Whether the step reaches the end of the known tokens, and so yields a new one."""
        return self.end >= len(self.request.token_ids)

    def valid_count(self, new_tokens: Sequence[int]) -> int:
        """How many of the step's tokens stand, given those that it yielded."""
        return self.count - len(self.drafts) + max(len(new_tokens) - 1, 0)

    @property
    def phase(self) -> Phase:
        request = self.request
        if self.drafts:
            return Phase.VERIFY
        if request.output_len > 0 and request.computed == len(request.token_ids) - 1:
            return Phase.DECODE
        return Phase.CHUNK if request.computed else Phase.PREFILL
