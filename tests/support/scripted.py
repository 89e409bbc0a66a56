"""A drafter that knows the answers, and gets as many tokens right as its script says."""

import itertools

from vllm import SamplingParams

NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
# Drafts offered, and how many of them are right.
SCRIPT = [(3, 3), (0, 0), (3, 0), (3, 1), (2, 2), (3, 2), (1, 1)]


class Scripted:
    def __init__(self, outputs, script=SCRIPT):
        self._answers = {
            tuple(out.prompt_token_ids): [*out.outputs[0].token_ids, 0, 0, 0] for out in outputs
        }
        self._script, self.offered, self.right = itertools.cycle(script), 0, 0

    def propose(self, forward, result, counts):
        return [self._draft(work.request, n) for work, n in zip(forward.batch, counts, strict=True)]

    def _draft(self, request, most):
        if not most:
            return []
        offered, right = (min(count, most) for count in next(self._script))
        answer = self._answers[tuple(request.token_ids[: request.prompt_len])][request.output_len :]
        self.offered, self.right = self.offered + offered, self.right + right
        return answer[:right] + [token ^ 1 for token in answer[right:offered]]


def sampled():
    return SamplingParams(
        max_tokens=40, seed=3, top_p=0.9, frequency_penalty=0.6, logprobs=2, ignore_eos=True
    )
