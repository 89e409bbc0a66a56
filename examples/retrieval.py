"""Answers questions from a folder of text files: it embeds them, reranks, and asks a chat model.

    python -m examples.retrieval FOLDER QUESTION...

It starts a server for each of the three models, and stops them when it has answered.
"""

import argparse
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np
import openai
from numpy.typing import NDArray

from examples.local_servers import local_servers
from examples.text_folder import Passage, read_passages

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS_PER_REQUEST = 64
# The embeddings choose the candidates quickly, and the slower reranker picks the sources from them.
CANDIDATES, SOURCES = 20, 3
# Code and some scripts take a token for each character, which is more than these models read.
CUT_TO_FIT = {"truncate_prompt_tokens": -1}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m examples.retrieval",
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="of UTF-8 text files, with its subfolders")
    parser.add_argument("questions", nargs="+", metavar="question", help="each in quotes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="to answer")
    parser.add_argument("--start-timeout", type=int, default=900, help="seconds to become healthy")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    if not all(question.strip() for question in arguments.questions):
        parser.error("a question is empty")
    if arguments.start_timeout <= 0:
        parser.error("--start-timeout must be positive")
    return arguments


def embed(client: openai.OpenAI, texts: list[str]) -> NDArray[np.float32]:
    """The vectors have length 1, so the product of two is their cosine."""
    parts = []
    for start in range(0, len(texts), TEXTS_PER_REQUEST):
        batch = texts[start : start + TEXTS_PER_REQUEST]
        response = client.embeddings.create(model=EMBEDDER, input=batch, extra_body=CUT_TO_FIT)
        parts.append(np.array([each.embedding for each in response.data], np.float32))
    return np.concatenate(parts)


def rerank(client: openai.OpenAI, question: str, candidates: list[Passage]) -> list[Passage]:
    """The best come first. OpenAI's API has no such route, so the client has no method for it."""
    documents = [each.text for each in candidates]
    body = {"model": RERANKER, "query": question, "documents": documents, "top_n": SOURCES}
    url = str(client.base_url.join("/rerank"))  # outside /v1
    response: Any = client.post(url, body=body | CUT_TO_FIT, cast_to=object)
    return [candidates[each["index"]] for each in response["results"]]


def answer(client: openai.OpenAI, model: str, question: str, sources: list[Passage]) -> str:
    # A small model heeds most what it read last, so the best source goes next to the question.
    context = "\n\n".join(each.text for each in reversed(sources))
    prompt = f"{context}\n\nUsing the text above, answer this question briefly: {question}"
    response = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=200
    )
    return (response.choices[0].message.content or "").strip()


def answer_all(arguments: argparse.Namespace, passages: list[Passage]) -> None:
    servers = {
        "embedder": [EMBEDDER, "--runner=pooling"],
        "reranker": [RERANKER, "--runner=pooling"],
        # The KV cache then holds one request. By default it may take half of the free memory.
        "chat model": [arguments.model, "--max-num-seqs=1"],
    }
    with local_servers(servers, arguments.start_timeout) as (embedder, reranker, chat):
        print(f"Embedding {len(passages)} passages.", file=sys.stderr)
        vectors = embed(embedder, [each.text for each in passages])
        for question in arguments.questions:
            cosines = vectors @ embed(embedder, [question])[0]
            candidates = [passages[index] for index in np.argsort(-cosines)[:CANDIDATES]]
            sources = rerank(reranker, question, candidates)
            print(f"Question: {question}")
            print(f"Answer: {answer(chat, arguments.model, question, sources)}")
            files = dict.fromkeys(each.file for each in sources)
            print(f"Sources: {', '.join(files)}\n", flush=True)


def main() -> None:
    arguments = parse_arguments()
    # Exiting, unlike dying of the signal, stops the servers.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if not (passages := read_passages(arguments.folder)):
        sys.exit(f"{arguments.folder} holds no text.")
    try:
        answer_all(arguments, passages)
    except openai.APIError as error:
        sys.exit(f"The request to {error.request.url.path} failed: {error.message}")


if __name__ == "__main__":
    main()
