"""The texts to embed. They are cut from Python's language reference, which every Python has."""

import random
import re
from functools import cache
from pydoc_data.topics import topics

PASSAGE_WORDS, SENTENCE_WORDS = (120, 220), (8, 40)


def cut_texts(count: int, words: tuple[int, int]) -> list[str]:
    """The same in every run. `words` has the least and the most for a text."""
    prose, numbers = _prose(), random.Random(0)
    starts = numbers.sample(range(len(prose) - words[1]), count)
    return [" ".join(prose[start : start + numbers.randint(*words)]) for start in starts]


@cache
def _prose() -> list[str]:
    """The words of the paragraphs that hold no code or markup, which would take more tokens."""
    paragraphs = dict.fromkeys(
        " ".join(paragraph.replace('"', "").split())
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
    )
    plain = re.compile(r"[A-Z][A-Za-z ,.;:()\u2019-]{80,}\.")
    return " ".join(filter(plain.fullmatch, paragraphs)).split()
