"""The random numbers of sampling."""

import hashlib


def uniform(seed: int, index: int) -> float:
    """The random number for a request's `index`th token.

    It depends on nothing else, so batching, preemption and speculation cannot shift the stream.
    """
    digest = hashlib.blake2b(f"{seed}:{index}".encode(), digest_size=4).digest()
    return (int.from_bytes(digest, "little") >> 8) / 2**24
