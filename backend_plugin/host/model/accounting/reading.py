"""Watches vLLM's loader read a checkpoint, and refuses one that does not match the model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from vllm.config import LoadConfig, ModelConfig

from backend_plugin.compat.patching import rebound
from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import logger
from backend_plugin.host.model.accounting import findings
from backend_plugin.host.model.accounting.ledger import Ledger, Target
from backend_plugin.host.model.accounting.side_tensors import SideTensors
from backend_plugin.system.load_pages import without_mapped_pages

Weights = Iterable[tuple[str, Tensor]]


class CheckpointAccount:
    """What one rank has loaded from one model's checkpoint, and what is missing or misshapen."""

    def __init__(self, load_config: LoadConfig, model_config: ModelConfig) -> None:
        self._load_config = load_config
        self._checkpoint = model_config.model_weights or model_config.model
        self.unfilled: list[Target] = []
        self._misfits: list[str] = []
        self._ledger: Ledger | None = None

    def read(
        self,
        model: Any,
        load: Callable[[], None],
        group: Any,
        between: Callable[[Weights, Ledger], Weights],
    ) -> None:
        """`load` is vLLM's loader. Every rank of `group` must call this.

        The tensors pass through `between` on their way to the model.
        """
        ledger, side_tensors = Ledger(model), SideTensors(model)
        declared: set[str] = set()
        load_weights = model.load_weights

        # Returning None turns off vLLM's own check for missing weights. That check overlooks linear
        # layers and embeddings, and rejects some valid models under --quantization.
        def load_watched(weights: Weights) -> None:
            copies = without_mapped_pages(self._readable(weights))
            watched = ledger.watch(side_tensors.sift(copies))
            declared.update(load_weights(between(watched, ledger)) or ())

        try:
            with rebound("checked_weight_loading", model, load_weights=load_watched), ledger:
                load()
        except PluginError:
            raise
        except (AssertionError, IndexError, RuntimeError) as error:
            if problem := findings.explain_failure(error, ledger):
                raise findings.checkpoint_error(self._checkpoint, [problem]) from error
            raise
        except (AttributeError, KeyError) as error:
            # This is how vLLM's experts, and some models, fail on a tensor without a parameter.
            name = ledger.latest
            is_of_expert = ".experts." in name and name.rpartition(".")[2] in str(error)
            if is_of_expert or error.args == (name,):
                problem = f"The model has no place for {ledger.latest}."
                raise findings.checkpoint_error(self._checkpoint, [problem]) from error
            raise
        self._misfits = [*findings.oversized_tensors(ledger, group), *side_tensors.apply(ledger)]
        self._ledger, self.unfilled = ledger, findings.unfilled_targets(model, ledger, declared)

    def settle(self, model: Any, optional: Sequence[Tensor] = ()) -> None:
        """Raises if anything is wrong. Dropped and `optional` parameters may stay unfilled."""
        if self._ledger is None:
            return
        unfilled = [
            target
            for target in findings.still_in_use(model, self.unfilled)
            if not any(target.tensor is tensor for tensor in optional)
        ]
        problems = self._misfits + findings.explain_unfilled(model, self._ledger, unfilled)
        # The ledger would keep alive what a draft head has dropped, such as its empty embedding.
        self._ledger, self.unfilled = None, []
        if not problems:
            return
        error = findings.checkpoint_error(self._checkpoint, problems)
        extra = self._load_config.model_loader_extra_config
        if isinstance(extra, dict) and extra.get("enable_weights_track") is False:
            logger.warning("Serving anyway, as enable_weights_track is false. %s", error)
        else:
            raise error

    def _readable(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Keeps a broken file from being blamed on the tensor that was loaded before it."""
        try:
            yield from weights
        except (AssertionError, IndexError, RuntimeError) as error:
            raise PluginError(
                f"vLLM cannot read {self._checkpoint} with --load-format "
                f"{self._load_config.load_format}: {error!r}"
            ) from error
