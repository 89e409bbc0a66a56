"""The cache of a request that fails on the prefill instance never reaches a decode instance."""

from tests.support.lab import laboratory
from tests.support.transfer_ranks import EMPTY, Pair, empty_layers, no_fence, outcomes

TOKENS = 100


def fail_in_the_last_step():
    source, target = (empty_layers("ab", 2, 0, 1, size) for size in (32, 16))
    with Pair([source], [target], TOKENS) as pair:
        (sender,) = pair.senders
        pair.load()
        pair.begin(TOKENS)
        sender.abandon({"p"})
        sender.layers_done("ab", no_fence)
        sender.end_step(no_fence)
        (outcome,) = outcomes(pair.receivers)
    assert outcome.failure
    assert all((layer.views[0] == EMPTY).all() for layer in target.values())


def test_no_row_of_a_failed_request_is_sent():
    with laboratory() as call:
        call(fail_in_the_last_step)
