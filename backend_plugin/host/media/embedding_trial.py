"""Checks at start-up that a model treats embeddings as it treats the tokens that they stand for.

vLLM's model classes all take `inputs_embeds`, but a class may ignore it, or skip something that it
does for tokens. Every request that shared a pass with prompt embeddings would then be wrong.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.sequence import IntermediateTensors

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.parallel.pipeline import ModelOutput

Arguments = dict[str, Any]


def check_at_next_pass(
    model: Any, width: int, with_embeddings: Callable[[Arguments, Tensor], Arguments]
) -> None:
    """The next pass must be a trial of one token, which can be repeated without harm.

    A hook does the work, because the model can run only inside a pass's forward context.
    """

    def compare(_: object, __: object, arguments: Arguments, output: ModelOutput) -> None:
        hook.remove()
        expected = _hidden_states(output)
        try:
            embedded = model.embed_input_ids(arguments["input_ids"])
            # A model may change its input in place.
            same, other = (
                _hidden_states(model.forward(**with_embeddings(arguments, given)))
                for given in (embedded.clone(), embedded.flip(1))
            )
        except Exception as error:
            _refuse(f"It raises {error!r} when it is given embeddings.")
        if embedded.shape[1] != width:
            _refuse(f"Its embeddings are {embedded.shape[1]} wide, but its config says {width}.")
        if not torch.allclose(same, expected, rtol=0, atol=0, equal_nan=True):
            _refuse("It computes something else for a token's embedding than for the token.")
        if torch.equal(other, expected):
            _refuse("It ignores the embeddings.")

    hook = model.register_forward_hook(compare, with_kwargs=True)


def _hidden_states(output: ModelOutput) -> Tensor:
    """The trial token's row. Any others are padding."""
    if isinstance(output, IntermediateTensors):
        output = output["hidden_states"]
    hidden = output[0] if isinstance(output, tuple) else output
    return hidden.to("cpu", copy=True)[:1]


def _refuse(reason: str) -> NoReturn:
    raise UnsupportedError(
        "--enable-prompt-embeds with this model", f"{reason} Leave the flag out."
    )
