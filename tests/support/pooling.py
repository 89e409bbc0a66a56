"""Seeded pooling models, and what transformers computes with them."""

from functools import cache

import torch

from tests.support.engine import runner_of
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import COMMON, model_folder, roughen

_ENCODER = {"num_key_value_heads": 4, "max_position_embeddings": 300}
# A name's model_type, its class in transformers, and how its config differs from the common one.
RECIPES = {
    "bert": ("bert", "BertModel", _ENCODER),
    "roberta": ("roberta", "RobertaModel", {**_ENCODER, "pad_token_id": 1}),
    "xlm-roberta-classifier": (
        "xlm-roberta",
        "XLMRobertaForSequenceClassification",
        {**_ENCODER, "pad_token_id": 1, "num_labels": 3},
    ),
    "modernbert": (
        "modernbert",
        "ModernBertModel",
        {
            **_ENCODER,
            "num_hidden_layers": 3,
            "global_attn_every_n_layers": 2,
            "local_attention": 16,
            "cls_token_id": 1,
            "sep_token_id": 2,
        },
    ),
    "qwen3": ("qwen3", "Qwen3ForCausalLM", {"head_dim": 32}),
    "qwen3-classifier": (
        "qwen3",
        "Qwen3ForSequenceClassification",
        {"head_dim": 32, "num_labels": 3},
    ),
}


@cache
def seeded(name):
    """The model in transformers, and its checkpoint's folder. Its tokens are "t0", "t1"..."""
    import transformers
    from tokenizers import Tokenizer, models

    model_type, class_name, own = RECIPES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**COMMON, **own})
    model = roughen(getattr(transformers, class_name)(config))
    folder = model_folder(f"pooling-{name}")
    model.save_pretrained(folder)
    vocabulary = {f"t{index}": index for index in range(config.vocab_size)}
    words = Tokenizer(models.WordLevel(vocabulary, "t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model, str(folder)


@torch.no_grad()
def true_hidden(name, tokens):
    return seeded(name)[0].base_model(torch.tensor([tokens])).last_hidden_state[0]


@torch.no_grad()
def true_logits(name, tokens):
    return seeded(name)[0](torch.tensor([tokens])).logits[0]


def pool(llm, prompts, task, **params):
    """Each prompt's output, without the final activation. Prompts are text or token ids."""
    from vllm import PoolingParams

    inputs = [p if isinstance(p, str) else {"prompt_token_ids": p} for p in prompts]
    pooling_params = PoolingParams(**{"use_activation": False, **params})
    outputs = llm.encode(inputs, pooling_params, pooling_task=task, use_tqdm=False)
    return [output.outputs.data for output in outputs]


def assert_pooled(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def assert_hidden_states_match(llm, name, prompts):
    """For an engine whose pooling task is token_embed."""
    expected = [true_hidden(name, tokens) for tokens in prompts]
    assert_pooled(pool(llm, prompts, "token_embed"), expected)


def pooling_engine(model, **settings):
    """vLLM's embedding routes need a tokenizer, even for prompts of token ids."""
    return small_engine(model, skip_tokenizer_init=False, **settings)


def encoder_engine(name, task="token_embed", **settings):
    defaults = {"max_num_batched_tokens": 256, "pooler_config": {"task": task}}
    return pooling_engine(seeded(name)[1], **{**defaults, **settings})


def check_encoder(name, **settings):
    """Compares its hidden states with transformers', and returns the name of the device."""
    with encoder_engine(name, **settings) as llm:
        assert_hidden_states_match(llm, name, PROMPTS)
        return runner_of(llm).device.name
