"""A sample of the levels of a column that has too many, which does not depend on how the rows are split.

It is the levels with the smallest hash keys, and among those that cannot be plain numbers also the smallest, so that
a few words among many numbers are never missed. The sample of a union is the sample of the parts' samples.
"""

import numpy as np

from mpisgd.data import arrow
from mpisgd.data.arrow import Array
from mpisgd.data.encoding.cells import MISSING_KEY
from mpisgd.runtime.jit import kernel

_SAMPLE_SIZE, _WORD_SAMPLE_SIZE = 1000, 100
_IS_NUMBER_BYTE = np.isin(np.arange(256), list(b'0123456789.,+- \t"'))


@kernel
def _mark_words(text: np.ndarray, offsets: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return whether each of the cells at `indices` has a byte that no plain number has."""
    is_word = np.zeros(len(indices), np.bool_)
    for position, index in enumerate(indices):
        for offset in range(offsets[index], offsets[index + 1]):
            if not _IS_NUMBER_BYTE[text[offset]]:
                is_word[position] = True
                break
    return is_word


def _mark_sampled(is_word: np.ndarray) -> np.ndarray:
    """Return which of some distinct levels, in ascending order of their keys, are in their sample."""
    return (np.arange(len(is_word)) < _SAMPLE_SIZE) | (is_word & (is_word.cumsum() <= _WORD_SAMPLE_SIZE))


def select_sample(keys: np.ndarray, texts: Array) -> np.ndarray:
    """Return the ascending indices of the first occurrences of the sampled levels among `keys` and their `texts`."""
    first = np.unique(keys, return_index=True)[1]
    return np.sort(first[_mark_sampled(_mark_words(*arrow.text_buffers(texts), first))])


class SampleFilter:
    """Finds, in one batch after another, the cells of a column whose levels enter the sample."""

    def __init__(self) -> None:
        self._keys, self._is_word = np.empty(0, np.uint64), np.empty(0, bool)  # ascending

    def find_new_cells(self, keys: np.ndarray, cells: Array, start: int) -> np.ndarray:
        """Return the ascending indices of those cells. `keys` are those of `cells` from index `start`."""
        limit, word_limit = (
            sampled[size - 1] if len(sampled) >= size else np.iinfo(np.uint64).max
            for sampled, size in ((self._keys, _SAMPLE_SIZE), (self._keys[self._is_word], _WORD_SAMPLE_SIZE))
        )
        rows = np.flatnonzero((keys <= max(limit, word_limit)) & (keys != MISSING_KEY))
        is_word = _mark_words(*arrow.text_buffers(cells), rows + start)
        is_candidate, known_count = is_word | (keys[rows] <= limit), len(self._keys)
        rows, is_word = rows[is_candidate], np.concatenate([self._is_word, is_word[is_candidate]])
        merged, first = np.unique(np.concatenate([self._keys, keys[rows]]), return_index=True)
        is_sampled = _mark_sampled(is_word[first])
        self._keys, self._is_word, first = merged[is_sampled], is_word[first][is_sampled], first[is_sampled]
        return start + np.sort(rows[first[first >= known_count] - known_count])
