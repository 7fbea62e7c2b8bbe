"""An open-addressing hash table from the levels of all categorical columns to non-negative integers."""

import numpy as np

from mpisgd.runtime.jit import inline, kernel

ABSENT = -1
_SALT = np.uint64(0xD1342543DE82EF95)


@inline
def salt_key(key: np.uint64, column: int) -> np.int64:
    """Return `key` made distinct between columns."""
    return np.int64(key + np.uint64(column) * _SALT)


@inline
def find_slot(slots: np.ndarray, salted_key: np.int64) -> np.uint64:
    """Return the row of `slots` that holds `salted_key`, or else the empty one in which it belongs."""
    mask = np.uint64(len(slots) - 1)
    slot = np.uint64(salted_key) & mask
    while (slots[slot, 0] != salted_key) & (slots[slot, 1] != ABSENT):
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def _access_values(slots: np.ndarray, keys: np.ndarray, columns: np.ndarray, values: np.ndarray, insert: bool) -> None:
    for index in range(len(keys)):
        salted_key = salt_key(keys[index], columns[index])
        slot = find_slot(slots, salted_key)
        if insert and slots[slot, 1] == ABSENT:
            slots[slot, 0], slots[slot, 1] = salted_key, values[index]
        values[index] = slots[slot, 1]


class KeyTable:
    """`slots` is (capacity, 2) int64: a salted key and its value, or ABSENT, so that a lookup reads one cache line."""

    def __init__(self) -> None:
        self.slots = np.full((4, 2), ABSENT, np.int64)

    def reserve(self, key_count: int) -> None:
        """Make room for a total of `key_count` keys, at a load factor of at most a half."""
        if 2 * key_count > len(self.slots):
            salted_keys, values = self.slots[self.slots[:, 1] != ABSENT].T.copy()
            self.slots = np.full((2 << key_count.bit_length(), 2), ABSENT, np.int64)
            self.insert_values(salted_keys.view(np.uint64), np.zeros(len(values), np.int64), values)

    def insert_values(self, keys: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        """Insert the keys that are absent. Their capacity must be reserved."""
        _access_values(self.slots, keys, columns, values.copy(), True)

    def get_values(self, keys: np.ndarray, columns: np.ndarray) -> np.ndarray:
        values = np.empty(len(keys), np.int64)
        _access_values(self.slots, keys, columns, values, False)
        return values
