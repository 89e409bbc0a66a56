"""Trains an EAGLE3 head for a small Llama on the model's own generations, on a CPU.

    python -m examples.train_eagle3 heads/smollm2-135m

The model makes up its own prompts and answers them, while we keep its hidden states. The head
then learns to predict the model's next distribution from them.
"""

import argparse
import math
import os
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from examples.eagle3_head import Eagle3Head, tapped_layers

DRAFT_VOCABULARY = 8192
ANSWER_TOKENS = 160
# Left to itself, the model would ask much the same few things.
OPENINGS = (
    "Write a", "Explain", "What is", "How do", "Describe", "Imagine you", "Why", "Can you", "If",
    "Write a Python function", "Solve", "List", "Compare", "A", "Rewrite", "Given the",
)  # fmt: skip


@dataclass
class Conversation:
    token_ids: Tensor
    states: Tensor  # per token but the last: the tapped layers, then the final hidden state


def converse(model: str, count: int, layers: list[int]) -> list[Conversation]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that we can reach the model runner
    from vllm import LLM, SamplingParams

    llm = LLM(model, max_model_len=512, max_num_seqs=96, enable_prefix_caching=False)
    tokenizer = llm.get_tokenizer()

    def chat(question: str, **options: bool) -> str:
        messages = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)

    openings = [OPENINGS[index % len(OPENINGS)] for index in range(count)]
    # The system prompt is cut off, because it has more tokens than the question.
    starts = [chat(text, continue_final_message=True) for text in openings]
    starts = [text[text.rindex(tokenizer.bos_token) :] for text in starts]
    endings = llm.generate(starts, SamplingParams(max_tokens=32, top_p=0.98, stop="\n\n"))
    questions = [text + out.outputs[0].text for text, out in zip(openings, endings, strict=True)]

    runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
    runner.model.set_aux_hidden_state_layers(tuple(layers))
    run_model = runner.run_model
    rows: defaultdict[Any, list[Tensor]] = defaultdict(list)

    def run_and_keep(batch: Any, plan: Any) -> tuple[Tensor, Tensor]:
        hidden, features = run_model(batch, plan)
        parts = torch.cat([features, hidden], 1).split([work.count for work in batch])
        for work, part in zip(batch, parts, strict=True):
            if work.request.computed == 0:  # it starts again after a preemption
                rows[work.request].clear()
            rows[work.request].append(part)
        return hidden, features

    runner.run_model = run_and_keep
    prompts = [chat(text, add_generation_prompt=True) for text in questions]
    llm.generate(prompts, SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0.7))
    return [
        Conversation(torch.tensor(request.token_ids), torch.cat(parts))
        for request, parts in rows.items()
    ]


def train(target: Any, data: list[Conversation], epochs: int) -> Eagle3Head:
    hidden_size, output_weight = target.config.hidden_size, target.lm_head.weight.detach()
    counts = torch.cat([one.token_ids for one in data]).bincount(minlength=len(output_weight))
    # Among unseen tokens, a tokenizer's earlier ones are the commoner.
    ranking = counts - torch.arange(len(counts)) / len(counts)
    head = Eagle3Head(target.config, ranking.topk(DRAFT_VOCABULARY).indices.sort().values)
    # So little text cannot teach an output layer, so the head keeps the target's.
    head.lm_head.weight.requires_grad_(False).copy_(output_weight[head.vocabulary])
    head.norm.weight.data.copy_(target.model.norm.weight)
    # A few channels are thousands of times larger than the rest, above all at the first token.
    sample = torch.cat([one.states[1:, :-hidden_size] for one in data[:100]]).float()
    spread = sample.square().mean(0).sqrt()

    matrices = [w for w in head.parameters() if w.dim() == 2 and w.requires_grad]
    norms: dict[str, Any] = {
        "params": [w for w in head.parameters() if w.dim() == 1],
        "weight_decay": 0.0,
    }
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, norms], 2e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    batches = [batch for _ in range(epochs) for batch in _batches(data)]
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 40, 1, 2 * (1 - step / len(batches)))
    )
    for step, batch in enumerate(progress := tqdm(batches, "Training")):
        tokens = _padded([one.token_ids for one in batch])
        features, final = (
            _padded([one.states for one in batch]).float().tensor_split([-hidden_size], 2)
        )
        embeddings = target.model.embed_tokens(tokens).detach()
        counted = _padded([torch.ones(len(one.states), dtype=torch.bool) for one in batch])

        hidden, shift = head.fc(features / spread), 1
        if step % 3 == 2:  # a later draft starts from the head's own output
            with torch.no_grad():
                hidden, shift = head(embeddings[:, 1:], hidden)[:, :-1], 2
        out = head(embeddings[:, shift:], hidden)[:, :-1][counted[:, shift:]]
        wanted = final[:, shift:][counted[:, shift:]]
        logits, teacher = head.logits(out), head.lm_head(wanted)
        loss = functional.cross_entropy(logits, teacher.softmax(1))
        loss = loss + 3 * functional.smooth_l1_loss(head.norm(out), wanted)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if shift == 1:
            agreement = (logits.argmax(1) == teacher.argmax(1)).float().mean()
            progress.set_postfix(loss=f"{loss.item():.2f}", agreement=f"{agreement:.0%}")
    head.fc.weight.data /= spread
    return head


def _batches(data: list[Conversation], size: int = 3) -> list[list[Conversation]]:
    """Batches of conversations of similar length, in a random order."""
    ordered = sorted(data, key=lambda one: len(one.states) + random.uniform(0, 16))
    batches = [ordered[index * size :][:size] for index in range(math.ceil(len(data) / size))]
    random.shuffle(batches)
    return batches


def _padded(tensors: list[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where to save the head")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=900)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.conversations < 1 or arguments.epochs < 1:
        parser.error("--conversations and --epochs must be positive")
    arguments.folder.mkdir(parents=True, exist_ok=True)  # fail now, not after the training
    random.seed(0)
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if target.config.model_type != "llama":
        parser.error(f"the head is a Llama layer, and {arguments.model} is no Llama")
    layers = tapped_layers(target.config.num_hidden_layers)
    data = converse(arguments.model, arguments.conversations, layers)
    train(target, data, arguments.epochs).save(arguments.folder)
    print(f"Saved the head in {arguments.folder}.")


if __name__ == "__main__":
    main()
