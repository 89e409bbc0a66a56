"""What every engine is asked. The peers import this, so it needs nothing but Python."""

import random
from typing import Any

# All the engines know these settings by the same names.
SAMPLING: dict[str, Any] = {
    "temperature": 0.7,
    "top_k": 50,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
}


def random_prompts(requests: int, tokens: int, seed: int) -> list[list[int]]:
    numbers = random.Random(seed)
    return [numbers.choices(range(1000, 40000), k=tokens) for _ in range(requests)]
