"""What the worker remembers about a request between steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from backend_plugin.core.plan import Phase
from backend_plugin.runner.sampling.candidate_scores import CandidateScores
from backend_plugin.runner.sampling.processors import RequestProcessors
from backend_plugin.runner.sampling.prompt_logprobs import PromptLogprobs
from backend_plugin.runner.sampling.rules import LogitRules
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.sampling.thinking import ThinkingBudget

_UNKNOWN = -1  # stands for a token that this pipeline stage was never told


@dataclass(eq=False)
class Request:
    id: str
    token_ids: list[int]  # the prompt, then everything sampled
    prompt_len: int
    sampling: SamplingSettings
    block_ids: list[list[int]]  # per cache group
    computed: int = 0  # leading tokens whose keys and values are cached
    # Where the last step left this request's recurrent states. The key is the cache group and the
    # number of tokens that the state has seen, and the value is the block that holds it.
    state_slots: dict[tuple[int, int], int] = field(default_factory=dict)
    rules: LogitRules = field(init=False)
    prompt_logprobs: PromptLogprobs | None = field(init=False, default=None)
    candidate_scores: CandidateScores | None = field(init=False, default=None)
    thinking: ThinkingBudget | None = field(init=False, default=None)
    processors: RequestProcessors | None = field(init=False, default=None)
    failure: str | None = field(init=False, default=None)  # why it must end at its first step
    # Under async scheduling: the row of the step that is sampling the last of `token_ids`.
    awaited_row: int | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.rules = LogitRules(self.sampling, self.prompt_len, self.token_ids[: self.prompt_len])
        self._start_from_known_tokens()

    @property
    def output_len(self) -> int:
        return len(self.token_ids) - self.prompt_len

    def follow_scheduler(self, output_len: int, next_tokens: Sequence[int]) -> None:
        """Under pipeline parallelism, adopts the scheduler's output length and next tokens.

        An earlier stage can be behind the scheduler. It does not sample, so it learns a token only
        when it has to compute it, and never learns which drafts were accepted. The last stage can
        be ahead, because the scheduler drops a step's output if it has preempted the request since.
        """
        missing = output_len - self.output_len
        self.token_ids += [_UNKNOWN] * missing
        if missing < 0:
            del self.token_ids[missing:]
            self.awaited_row = None
            self._start_from_known_tokens()
        self.token_ids[self.computed : self.computed + len(next_tokens)] = next_tokens

    def await_token(self, row: int) -> None:
        """Token 0 holds the place of one that is still on the device."""
        self.token_ids.append(0)
        self.awaited_row = row

    def receive(self, token: int) -> None:
        """The awaited token has arrived. It is not wanted if the scheduler has dropped it since."""
        if self.awaited_row is not None:
            self.token_ids[-1], self.awaited_row = token, None

    def leave_batch(self) -> None:
        """The request has finished, or has been preempted."""
        if self.processors:
            self.processors.release()

    def _start_from_known_tokens(self) -> None:
        """Starts afresh whatever follows the request's tokens, and may have seen dropped ones."""
        settings = self.sampling
        self.leave_batch()
        self.rules.forget_output()
        if settings.thinking_budget is not None and settings.thinking_markers:
            self.thinking = ThinkingBudget(settings.thinking_budget, settings.thinking_markers)
        # A prompt's scores go out with the first token. A request that resumes later has sent them.
        if settings.prompt_logprobs is not None and self.output_len == 0:
            self.prompt_logprobs = PromptLogprobs(
                self.token_ids, settings.prompt_logprobs, settings.prompt_logprobs_start
            )
        if settings.candidates is not None and self.output_len == 0:
            self.candidate_scores = CandidateScores(settings.candidates, settings.candidates_start)


class Work:
    """One request's part in a step: `count` tokens, starting at its first uncomputed one.

    It describes the step as scheduled, even after sampling has added tokens to the request.
    """

    def __init__(
        self, request: Request, count: int, drafts: Sequence[int] = (), placeholders: int = 0
    ) -> None:
        self.request, self.count = request, count
        self.drafts = drafts  # speculative tokens, which are the last of the `count`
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
        """The number of this step's tokens that remain once rejected drafts are dropped."""
        return self.count - len(self.drafts) + max(len(new_tokens) - 1, 0)
