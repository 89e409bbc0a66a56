"""A few layers of a published model, with random weights, and the passes that it replays."""

import os
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from backend_plugin.devices.cpu.replay.program import Program
from backend_plugin.devices.cpu.replay.recorder import record
from benchmarks.many_cores.simulation import RecordedPass
from benchmarks.published_shapes import SHAPES, write_config

CONTEXT, CHUNK = 4096, 2048
# The output head is cut to this share, to save time and memory, and counted that many times.
HEAD_PARTS = 4


class RecordedModel:
    def __init__(self, name: str, quantization: str | None) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM

        fields = SHAPES[name] | {"vocab_size": SHAPES[name]["vocab_size"] // HEAD_PARTS}
        # The second layer of each kind finds the kernels' code in the cache, as all later ones do.
        layers = 4 if "layer_types" in fields else 2
        self.repeats = fields["num_hidden_layers"] / layers
        fields["num_hidden_layers"] = layers
        if "layer_types" in fields:
            fields["layer_types"] = fields["layer_types"][:layers]
        if "first_k_dense_replace" in fields:
            fields["first_k_dense_replace"] = 0
        with tempfile.TemporaryDirectory() as folder:
            self._llm = LLM(
                str(write_config(fields, Path(folder))),
                load_format="dummy",
                dtype="bfloat16",
                quantization=quantization,
                skip_tokenizer_init=True,
                enable_prefix_caching=False,
                max_model_len=CONTEXT + 2,
                max_num_batched_tokens=CHUNK,
                max_num_seqs=1,
            )
        self._hidden_size, self._vocabulary = fields["hidden_size"], fields["vocab_size"]
        for _ in range(5):  # enough for prompts and decodes to be recorded
            self._passes(prompt=3)

    def passes(self) -> dict[str, RecordedPass]:
        """The last chunk of a prompt of CONTEXT tokens, the decode after it, and the logits."""
        *_, prefill, decode = self._passes(CONTEXT)
        executor: Any = self._llm.llm_engine.model_executor
        model = executor.driver_worker.worker.model_runner.model
        hidden = [torch.randn(1, self._hidden_size, dtype=torch.bfloat16)]
        with torch.inference_mode():
            _, head = record(lambda given: model.compute_logits(*given), hidden, [])
        return {"prefill": prefill, "decode": decode, "head": RecordedPass(head, 1, hidden, [])}

    def _passes(self, prompt: int) -> list[RecordedPass]:
        from vllm import SamplingParams
        from vllm.inputs import TokensPrompt

        seen, run = [], Program.run

        def noting(program: Program, tokens: int, *tensors: Sequence[Tensor]) -> Any:
            inputs, metadata = ([one.clone() for one in part] for part in tensors)
            seen.append(RecordedPass(program.recording, tokens, inputs, metadata))
            return run(program, tokens, *tensors)

        tokens = random.Random(0).choices(range(self._vocabulary), k=prompt)
        params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
        with (
            mock.patch.object(Program, "run", noting),
            mock.patch.object(Program, "run_for_rows", lambda *given: noting(*given[:-1])),
        ):
            self._llm.generate(TokensPrompt(prompt_token_ids=tokens), params, use_tqdm=False)
        return seen
