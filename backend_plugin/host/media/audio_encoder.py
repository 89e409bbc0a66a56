"""Runs Whisper's encoder on each new request's audio, for the decoder's cross-attention."""

import hashlib
from dataclasses import replace

import torch
from cachetools import LRUCache
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.sched.output import SchedulerOutput

from backend_plugin.host.media.encoder import MediaEncoder, UnusableItemError
from backend_plugin.host.step.participant import Participant, PassInputs
from backend_plugin.runner.cross_attention import EncoderKeys
from backend_plugin.runner.padding import PaddedStep

# The encoder takes about half of a transcription's time, and vLLM sends the same audio again after
# it has detected the language, and in each step of a beam search. Each entry takes at most 8 MiB.
_REMEMBERED_CLIPS = 4


class AudioEncoder(Participant):
    """A request whose audio cannot be used runs on zeros, and is then reported as failed."""

    def __init__(self, config: VllmConfig, model: SupportsMultiModal, device: torch.device) -> None:
        self._encoder, model_config = MediaEncoder(model, device), config.model_config
        shape = model_config.hf_config.max_source_positions, model_config.get_hidden_size()
        self._zeros = torch.zeros(shape, dtype=model_config.dtype, device=device)
        self._clips: dict[str, MultiModalFeatureSpec | None] = {}  # by request id
        self._encoded = LRUCache[bytes, Tensor](_REMEMBERED_CLIPS)

    def begin_step(self, step: SchedulerOutput) -> None:
        for request_id in step.finished_req_ids:
            self._clips.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            self._clips[new.req_id] = new.mm_features[0] if new.mm_features else None
        # Newer schedulers send a clip only while it is needed, as it is again after a preemption.
        for request_id, updates in getattr(step, "encoder_input_updates", {}).items():
            if (clip := self._clips[request_id]) and 0 in updates:
                self._clips[request_id] = replace(clip, data=updates[0])

    def before_pass(self, inputs: PassInputs) -> None:
        requests = [work.request for work in inputs.batch]
        new = [index for index, request in enumerate(requests) if request.computed == 0]
        # A padded prompt always takes a long pass, so a short one only rehearses a decode.
        if isinstance(inputs.plan, PaddedStep) and not inputs.plan.shape.long:
            new = []
        outputs = {index: self._output_for(requests[index].id, inputs.failures) for index in new}
        if not isinstance(inputs.plan, PaddedStep):
            # A request without audio has only the spare block, and a device that does not pad may
            # refuse to write one slot twice.
            new = [index for index in new if self._clips.get(requests[index].id)]
        if new:
            inputs.arguments["encoder_outputs"] = [outputs[index] for index in new]
        block_ids = [one.block_ids if self._clips.get(one.id) else None for one in requests]
        inputs.encoder_keys = EncoderKeys(len(self._zeros), block_ids, new)

    def _output_for(self, request_id: str, failures: dict[str, str]) -> Tensor:
        if request_id not in self._clips:  # a trial
            return self._zeros
        if (clip := self._clips[request_id]) is None:
            failures[request_id] = "This model only transcribes, and the request has no audio."
            return self._zeros
        digest = _digest(clip)
        if digest not in self._encoded:
            try:
                self._encoded[digest] = self._encoder.encode(clip)
            except UnusableItemError as error:
                failures[request_id] = f"The request's audio {str(error)[:400]}."
                return self._zeros
        return self._encoded[digest]


def _digest(clip: MultiModalFeatureSpec) -> bytes:
    """vLLM names a clip after its request, so only the spectrogram shows that two are the same."""
    features: Tensor = clip.data["input_features"].data
    digest = hashlib.sha256(repr((features.shape, features.dtype)).encode())
    digest.update(features.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
