"""Counter-based random numbers: draw i of a stream is a hash of (key, i), so any rank can make any draw.

The hash is SplitMix64's output function. It is the project's own stream, pinned by a test, because
NumPy's may change between releases.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from mpisgd.runtime.jit import inline, kernel


class RandomStream(IntEnum):
    """The purpose of a stream. Each has its own keys."""

    SHUFFLE = 0
    WEIGHTS = 1
    HOLDOUT = 2
    CURVATURE = 3
    SYNTHETIC = 4


@inline
def generate_bits(key: Any, counter: Any) -> Any:
    """Return 64 random bits for uint64 arguments: scalars in a kernel, arrays in Python."""
    bits = key + (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def _hash_key(seed: int, stream: int, index: int) -> Any:
    return generate_bits(
        generate_bits(generate_bits(np.uint64(0), np.uint64(seed)), np.uint64(stream)), np.uint64(index)
    )


def derive_key(seed: int, stream: RandomStream, index: int = 0) -> np.uint64:
    """Return the key of one stream, such as the shuffle of epoch `index`."""
    return np.uint64(_hash_key(int(seed), int(stream), int(index)))


def generate_uniform(key: np.uint64, first: int, count: int) -> np.ndarray:
    """Return draws `first` to `first + count` of a stream, as float64 in [0, 1)."""
    return (
        generate_bits(np.array([key]), np.arange(first, first + count, dtype=np.uint64)) >> np.uint64(11)
    ) * 2.0**-53
