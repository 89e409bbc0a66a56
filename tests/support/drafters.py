"""Tiny checkpoints with draft heads, and plain renderings of those heads.

transformers has no draft heads, but a head is little more than one of its one-layer models.
"""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from examples.eagle3_head import Eagle3Head, tapped_layers
from tests.support.scenarios import PROMPTS
from tests.support.tiny_models import COMMON, model_folder, roughen, tiny_config, tiny_model
from tests.support.truth import ASSEMBLED, true_logits, true_model

HIDDEN, VOCAB = COMMON["hidden_size"], COMMON["vocab_size"]


@dataclass
class Checkpoint:
    folder: str  # the target's
    speculation: dict  # its --speculative-config
    # From the known tokens and some drafts, to the logits of the next draft.
    next_logits: Callable


def decoder(config):
    from transformers import AutoModel
    from transformers.models.step3p7.modeling_step3p7 import Step3p7TextModel

    build = (
        Step3p7TextModel._from_config if config.model_type == "step3p5" else AutoModel.from_config
    )
    return build(config, attn_implementation="eager")


class Module(nn.Module):
    """Joins hidden states with the next tokens' embeddings, and runs one decoder layer."""

    def __init__(self, config, normalise=True):
        super().__init__()
        self.block = decoder(config)
        self.final_norm, self.block.norm = self.block.norm, nn.Identity()
        self.embedding_norm, self.hidden_norm = (
            type(self.final_norm)(HIDDEN, config.rms_norm_eps) if normalise else nn.Identity()
            for _ in range(2)
        )
        self.join = nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
        roughen(self)

    def forward(self, embeddings, hidden):
        joined = self.join(
            torch.cat([self.embedding_norm(embeddings), self.hidden_norm(hidden)], 1)
        )
        return self.block(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]

    def layer_weights(self, prefix):
        """In the names that published checkpoints use."""
        folder = model_folder("scratch")
        self.block.save_pretrained(folder)
        saved = load_file(folder / "model.safetensors")
        return {
            prefix + name.split("layers.0.")[1]: weight.clone()
            for name, weight in saved.items()
            if "layers.0." in name
        }


def chained(target, step):
    """One module, fed its own output. `step` maps embeddings and hidden states to hidden states."""

    @torch.no_grad()
    def next_logits(known, drafts):
        model = true_model(target)
        hidden = model.model(torch.tensor([known[:-1]]), use_cache=False).last_hidden_state[0]
        embeddings = model.model.embed_tokens(torch.tensor(known[1:] + drafts))
        while len(hidden) <= len(embeddings):
            hidden = torch.cat([hidden, step(embeddings[: len(hidden)], hidden)[-1:]])
        return model.lm_head(hidden[-1])

    return next_logits


def extend(name, weights, **config_changes):
    """A copy of a tiny model, with more weights."""
    folder = shutil.copytree(tiny_model(name), model_folder(f"{name}-mtp"), dirs_exist_ok=True)
    known = load_file(Path(tiny_model(name), "model.safetensors"))
    write(folder, {**known, **weights}, {**read_config(folder), **config_changes})
    ASSEMBLED[str(folder)] = true_model(tiny_model(name))
    return str(folder)


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def write(folder, weights, config):
    copies = {name: weight.detach().clone().contiguous() for name, weight in weights.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


@cache
def tiny_qwen_mtp():
    torch.manual_seed(1)
    module = Module(tiny_config("qwen3-next", num_hidden_layers=1, layer_types=["full_attention"]))
    weights = {
        **module.layer_weights("mtp.layers.0."),
        "mtp.fc.weight": module.join.weight,
        "mtp.pre_fc_norm_embedding.weight": module.embedding_norm.weight,
        "mtp.pre_fc_norm_hidden.weight": module.hidden_norm.weight,
        "mtp.norm.weight": module.final_norm.weight,
    }
    folder = extend("qwen3-next", weights, num_nextn_predict_layers=1)
    step = chained(folder, lambda *inputs: module.final_norm(module(*inputs)))
    return Checkpoint(folder, {"method": "mtp"}, step)


@cache
def tiny_deepseek_mtp(name="deepseek-v3"):
    """`name` is a recipe with latent attention. If that is sparse, so is the module's."""
    target = true_model(tiny_model(name))
    layer = f"model.layers.{target.config.num_hidden_layers}."
    own_indexer = {"indexer_types": ["full"]} if name == "glm-dsa" else {}
    torch.manual_seed(1)
    module = Module(tiny_config(name, num_hidden_layers=1, first_k_dense_replace=0, **own_indexer))
    weights = {
        **module.layer_weights(layer),
        f"{layer}eh_proj.weight": module.join.weight,
        f"{layer}enorm.weight": module.embedding_norm.weight,
        f"{layer}hnorm.weight": module.hidden_norm.weight,
        f"{layer}shared_head.norm.weight": module.final_norm.weight,
        f"{layer}shared_head.head.weight": target.lm_head.weight,
        f"{layer}embed_tokens.weight": target.model.embed_tokens.weight,
    }
    folder = extend(name, weights, num_nextn_predict_layers=1)

    def step(embeddings, hidden):
        first_blank = torch.cat([torch.zeros(1, HIDDEN), embeddings[1:]])  # as vLLM serves it
        return module.final_norm(module(first_blank, hidden))

    return Checkpoint(folder, {"method": "mtp"}, chained(folder, step))


@cache
def tiny_eagle():
    torch.manual_seed(1)
    config = tiny_config("llama", num_hidden_layers=1)
    module = Module(config, normalise=False)
    module.block.layers[0].input_layernorm = nn.Identity()
    head = model_folder("eagle")
    weights = {**module.layer_weights("layers.0."), "fc.weight": module.join.weight}
    write(head, weights, {**read_config(tiny_model("llama")), "num_hidden_layers": 1})
    speculation = {"method": "eagle", "model": str(head)}
    return Checkpoint(tiny_model("llama"), speculation, chained(tiny_model("llama"), module))


@cache
def tiny_step(mixed_modules=False):
    """Step-3.5, whose query heads differ by layer and whose three modules have a window.

    With `mixed_modules`, they fall in two cache groups. vLLM builds that only with equal heads.
    """
    from transformers import Step3p7TextConfig

    full, sliding = "full_attention", "sliding_attention"
    kinds, module_kinds = (
        [full, sliding, sliding],
        [sliding, full if mixed_modules else sliding, sliding],
    )

    def published(layer_types, sparse):
        count = len(layer_types)
        return {
            **{key: value for key, value in COMMON.items() if key != "num_key_value_heads"},
            "num_hidden_layers": count,
            "num_attention_groups": 2,
            "head_dim": 16,
            "layer_types": layer_types,
            "sliding_window": 24,
            "attention_other_setting": {
                "attention_type": sliding,
                "num_attention_heads": 4 if mixed_modules else 6,
                "num_attention_groups": 2,
                "head_dim": 16,
            },
            "rope_theta": 10000.0,
            "rms_norm_eps": 1e-5,
            "use_head_wise_attn_gate": True,
            "use_moe": True,
            "moe_layers_enum": sparse,
            "moe_num_experts": 4,
            "moe_top_k": 2,
            "moe_intermediate_size": 48,
            "share_expert_dim": 32,
            "moe_router_activation": "sigmoid",
            "moe_router_scaling_factor": 1.5,
            "use_moe_router_bias": True,
            "need_fp32_gate": True,
            "norm_expert_weight": True,
            "swiglu_limits": [0, 0, 7.0, 0, 0, 0][:count],
            "swiglu_limits_shared": [0] * count,
        }

    def transformers_config(layer_types, sparse):
        return Step3p7TextConfig(**published(layer_types, sparse))

    torch.manual_seed(0)
    body = roughen(decoder(transformers_config(kinds, "1,2")))
    heads = [nn.Linear(HIDDEN, VOCAB, bias=False) for _ in range(4)]
    modules = [Module(transformers_config([kind], "")) for kind in module_kinds]
    weights = {"lm_head.weight": heads[0].weight, **_step_names(body.state_dict())}
    for index, module in enumerate(modules, 3):
        layer = f"model.layers.{index}."
        block = _step_names(module.block.layers.state_dict(prefix="layers."))
        weights.update({name.replace("model.layers.0.", layer): x for name, x in block.items()})
        weights[f"{layer}eh_proj.weight"] = module.join.weight
        weights[f"{layer}enorm.weight"] = module.embedding_norm.weight
        weights[f"{layer}hnorm.weight"] = module.hidden_norm.weight
        weights[f"{layer}transformer.shared_head.norm.weight"] = module.final_norm.weight
        weights[f"{layer}transformer.shared_head.output.weight"] = heads[index - 2].weight

    folder = model_folder(f"step3.5-{mixed_modules}")
    extras = {"model_type": "step3p5", "architectures": ["Step3p5ForCausalLM"], "dtype": "float32"}
    if mixed_modules:
        extras["per_layer_config"] = None
    config = {**published(kinds + module_kinds, "1,2"), **extras}
    write(folder, weights, {**config, "num_hidden_layers": 3, "num_nextn_predict_layers": 3})

    def target(token_ids, use_cache):
        hidden = body(token_ids, use_cache=use_cache).last_hidden_state
        return SimpleNamespace(logits=heads[0](hidden))

    @torch.no_grad()
    def next_logits(known, drafts):
        # vLLM hands these modules the target's hidden states before its last norm.
        norm, body.norm = body.norm, nn.Identity()
        hidden = body(torch.tensor([known[:-1]]), use_cache=False).last_hidden_state[0]
        body.norm = norm
        for shift, module in enumerate(modules[: len(drafts) + 1], 1):
            tokens = torch.tensor((known + drafts)[shift : shift + len(hidden)])
            hidden = module(body.embed_tokens(tokens), hidden)
        return heads[shift](module.final_norm(hidden[-1]))

    ASSEMBLED[str(folder)] = target
    return Checkpoint(str(folder), {"method": "mtp"}, next_logits)


def _step_names(state):
    renamed = {}
    for name, weight in state.items():
        name = "model." + name.replace(".mlp.shared_experts.", ".share_expert.")
        name = name.replace(".mlp.gate.e_score_correction_bias", ".moe.router_bias")
        name = name.replace(".mlp.gate.weight", ".moe.gate.weight")
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                renamed[re.sub(r"mlp\.experts\..*", f"moe.{part}_proj.weight", name)] = half
        else:
            renamed[name.replace("mlp.experts.down_proj", "moe.down_proj.weight")] = weight
    return renamed


@cache
def tiny_eagle3(**changes):
    """With a reduced vocabulary, and trained just enough that some of its drafts are accepted."""
    target = tiny_model("deep-llama", **changes)
    vocabulary = torch.arange(VOCAB)[torch.arange(VOCAB) % 8 > 0]
    model, layers = true_model(target), tapped_layers(4)
    torch.manual_seed(0)
    head = Eagle3Head(model.config, vocabulary)

    prompts = torch.tensor([PROMPTS[1]])
    text = model.generate(prompts, max_new_tokens=24, min_new_tokens=24, do_sample=False)
    embeddings, features = _eagle3_inputs(target, layers, text)
    # Left to choose `foreach`, torch would ask torch_npu for a chip.
    optimizer = torch.optim.Adam(head.parameters(), 3e-3, foreach=False)
    labels = torch.searchsorted(vocabulary, text[0, 2:])
    for _ in range(30):
        optimizer.zero_grad()
        logits = head.logits(head(embeddings, head.fc(features)))
        nn.functional.cross_entropy(logits[0, :-1], labels).backward()
        optimizer.step()
    return _saved_eagle3(head, target, layers)


@cache
def tiny_eagle3_for_gpt_oss():
    """Untrained. vLLM's gpt-oss has `embedding` where other models have `embed_tokens`."""
    torch.manual_seed(0)
    head = Eagle3Head(tiny_config("llama"), torch.arange(8, VOCAB))
    return _saved_eagle3(head, tiny_model("gpt-oss", num_hidden_layers=6), [2, 3, 4])


@torch.no_grad()
def _eagle3_inputs(target, layers, tokens):
    model = true_model(target)
    states = model(tokens[:, :-1], output_hidden_states=True, use_cache=False).hidden_states
    return model.model.embed_tokens(tokens[:, 1:]), torch.cat([states[i] for i in layers], -1)


def _saved_eagle3(head, target, layers):
    head.save(folder := model_folder(f"eagle3-for-{Path(target).name}"))
    config = {**read_config(folder), "eagle_aux_hidden_state_layer_ids": layers}
    (folder / "config.json").write_text(json.dumps(config))

    @torch.no_grad()
    def next_logits(known, drafts):
        embeddings, features = _eagle3_inputs(target, layers, torch.tensor([known + drafts]))
        hidden = head.fc(features[:, : len(known) - 1])
        while (length := hidden.shape[1]) <= embeddings.shape[1]:
            hidden = torch.cat([hidden, head(embeddings[:, :length], hidden)[:, -1:]], 1)
        return torch.full((VOCAB,), -torch.inf).index_copy(
            0, head.vocabulary, head.logits(hidden[0, -1])
        )

    return Checkpoint(target, {"method": "eagle3", "model": str(folder)}, next_logits)


@cache
def tiny_draft_model():
    """The drafter has a sliding window, and so a cache group of its own."""
    drafter = tiny_model("mistral")
    speculation = {"method": "draft_model", "model": drafter}
    return Checkpoint(
        tiny_model("llama"),
        speculation,
        lambda known, drafts: true_logits(drafter, known + drafts)[-1],
    )


@cache
def tiny_eagle3_as_speculator():
    """The same head, in the format of the speculators library."""
    original, folder = tiny_eagle3(), model_folder("eagle3-speculator")
    own = read_config(original.speculation["model"])
    weights = load_file(Path(original.speculation["model"], "model.safetensors"))
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"speculative_tokens": 3}],
            "verifier": {"name_or_path": original.folder},
        },
        "draft_vocab_size": own.pop("draft_vocab_size"),
        "eagle_aux_hidden_state_layer_ids": own.pop("eagle_aux_hidden_state_layer_ids"),
        "norm_before_residual": False,
        "transformer_layer_config": own,
    }
    write(
        folder, {name.replace("midlayer.", "layers.0."): x for name, x in weights.items()}, config
    )
    return Checkpoint(
        original.folder, {"method": "eagle3", "model": str(folder)}, original.next_logits
    )
