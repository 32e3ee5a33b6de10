"""Seeds derived from a position in the run, so that randomness never depends on the order of execution."""

import hashlib


def derive_seed(*position: int | str) -> int:
    """A well-mixed 63-bit seed that is the same in every process and on every machine."""
    digest = hashlib.blake2b(repr(position).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
