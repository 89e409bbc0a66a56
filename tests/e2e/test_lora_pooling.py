"""LoRA adapters on models that embed or classify."""

import pytest
import torch
import transformers as hf

from tests.support.adapters import named, new_folder, write_adapter
from tests.support.checkpoints import refusal
from tests.support.engine import engine, runner_of
from tests.support.hub import SMOLLM, downloaded
from tests.support.replay import checking_replays
from tests.support.tiny_models import COMMON, roughen
from tests.support.truth import ASSEMBLED, random_prompts

PROMPTS = random_prompts(9, 9, 9, 40, 3, 17)
IN_BLOCKS = r".*\.\d+\..*(query|key|value|dense|_proj|Wqkv|Wi|Wo)"
_SPECIAL_TOKENS = {"cls_token_id": 1, "sep_token_id": 2}


def saved(loader, model_type, **fields):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **COMMON, **_SPECIAL_TOKENS, **fields)
    model, folder = roughen(loader.from_config(config, attn_implementation="eager")), new_folder()
    model.save_pretrained(folder)
    return model, folder


def pooling_engine(folder, **settings):
    limits = {"max_model_len": 64, "tokenizer": downloaded(SMOLLM), "runner": "pooling"}
    return engine(folder, enable_lora=True, max_loras=2, **limits, **settings)


def as_inputs(prompts):
    return [{"prompt_token_ids": prompt} for prompt in prompts]


@pytest.mark.parametrize(
    "model_type",
    [
        "bert",
        *(
            pytest.param(x, marks=pytest.mark.exhaustive)
            for x in ("roberta", "modernbert", "qwen3")
        ),
    ],
)
@torch.no_grad()
def test_embeddings_equal_pefts(model_type):
    base, folder = saved(hf.AutoModel, model_type)
    folders = [write_adapter(base, rank, r=rank, target_modules=IN_BLOCKS) for rank in (16, 3)]
    truths, adapters = [*map(ASSEMBLED.get, folders), base] * 2, [*map(named, folders), None] * 2
    pooling = {"pooling_type": "MEAN", "use_activation": False}
    with checking_replays(), pooling_engine(folder, pooler_config=pooling) as llm:
        outputs = llm.embed(as_inputs(PROMPTS), lora_request=adapters, use_tqdm=False)
        # Single queries of one length, whose pass is soon replayed.
        for prompt, adapter in zip(PROMPTS[:3] * 3, adapters[:3] * 3, strict=True):
            outputs += llm.embed(as_inputs([prompt]), lora_request=adapter, use_tqdm=False)
        assert runner_of(llm).calls.checked >= 2
    for output, truth in zip(outputs, truths + truths[:3] * 3, strict=True):
        tokens = torch.tensor([output.prompt_token_ids])
        expected = truth(input_ids=tokens).last_hidden_state[0].mean(0)
        torch.testing.assert_close(
            torch.tensor(output.outputs.embedding), expected, atol=1e-4, rtol=0
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
@torch.no_grad()
def test_a_classifier_takes_adapters_in_its_blocks_only(model_type):
    base, folder = saved(hf.AutoModelForSequenceClassification, model_type, num_labels=3)
    sound = write_adapter(base, 1, target_modules=IN_BLOCKS)
    head = write_adapter(base, 2, target_modules=["classifier", "score"])
    whole_head = write_adapter(base, 3, target_modules=IN_BLOCKS, task_type="SEQ_CLS")
    with pooling_engine(folder) as llm:
        (output,) = llm.classify(as_inputs(PROMPTS[:1]), lora_request=named(sound), use_tqdm=False)
        with pytest.raises(ValueError, match=r"outside the blocks|classifier matches no linear"):
            llm.llm_engine.add_lora(named(head))
        with pytest.raises(ValueError, match="modules_to_save"):
            llm.llm_engine.add_lora(named(whole_head))
    expected = ASSEMBLED[sound](input_ids=torch.tensor(PROMPTS[:1])).logits[0].softmax(0)
    torch.testing.assert_close(torch.tensor(output.outputs.probs), expected, atol=1e-4, rtol=0)


@pytest.mark.exhaustive
def test_whisper_is_refused():
    hf.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).save_pretrained(
        folder := new_folder()
    )
    settings = {"enable_lora": True, "skip_tokenizer_init": True, "max_model_len": 64}
    assert "LoRA (--enable-lora) on an encoder-decoder" in refusal(folder, engine, **settings)
