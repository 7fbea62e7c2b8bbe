"""Splitting free text into words, and hashing the words and the pairs of adjacent words.

A word is a run of letters and digits, compared without case, accents and apostrophes. Each Chinese or Japanese
character and each emoji is a word of its own. Saved models rely on the hashes.
"""

import unicodedata
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mpisgd.data import arrow
from mpisgd.data.bits import load_byte
from mpisgd.data.encoding.cells import is_ascii, mix_bits
from mpisgd.runtime.jit import kernel

# A character's table entry is its folded code point, plus these flags. A separator has none of the first three.
_IN_WORD, _STANDALONE, _IGNORED, _LETTER, _UPPERCASE, _SPACE = (1 << bit for bit in range(24, 30))
_CODE_MASK = 2**21 - 1
_TABLE_SIZE = 2**16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Tokens(NamedTuple):
    terms: np.ndarray  # uint64: a cell's index in the high 32 bits, and a word's or a pair's hash in the low ones
    keys: np.ndarray  # (cell_count,) uint64: a hash of each cell's words; 0 if it has none
    word_counts: np.ndarray  # the words that start with a letter and follow a space; and the capitalized ones of those


def _classify_character(character: str) -> int:
    code, category = ord(character), unicodedata.category(character)
    if (
        character in "'\N{RIGHT SINGLE QUOTATION MARK}\N{SOFT HYPHEN}"
        or 0x300 <= code < 0x370
        or 0xFE00 <= code < 0xFE10
    ):
        return _IGNORED
    if category == "So" or (category == "Lo" and 0x3040 <= code < 0xA000):
        return code | _STANDALONE | _LETTER * (category == "Lo")
    if category[0] not in "LNM":
        return _SPACE * character.isspace()
    decomposed = unicodedata.normalize("NFKD", character)
    folded = (decomposed[0] if all(0x300 <= ord(mark) < 0x370 for mark in decomposed[1:]) else character).casefold()
    code = ord(folded if len(folded) == 1 else character.lower()[0])
    return code | _IN_WORD | _LETTER * character.isalpha() | _UPPERCASE * character.isupper()


@cache
def _build_character_table(size: int) -> np.ndarray:
    return np.array([_classify_character(chr(code)) for code in range(size)], np.uint32)


@kernel
def _hash_terms(
    text: np.ndarray, offsets: np.ndarray, table: np.ndarray, is_missing: np.ndarray, tokens: Tokens
) -> int:
    """Fill `tokens`, and return the number of terms. Characters beyond `table` are standalone."""
    terms, keys, word_counts = tokens
    count = 0
    for cell in range(len(keys)):
        position: Any = np.int64(offsets[cell])
        stop = np.int64(offsets[cell + 1 - is_missing[cell]])
        word = previous = key = np.uint64(0)
        follows_space = True
        while position < stop or word:
            start, code = position, load_byte(text, position) if position < stop else 0
            position += 1
            if code >= 0xC0:  # UTF-8
                code &= 0x1F if code < 0xE0 else 0x0F
                while position < stop and load_byte(text, position) & 0xC0 == 0x80:
                    code = (code << 6 | load_byte(text, position) & 0x3F) & _CODE_MASK
                    position += 1
            entry = np.int64(table[np.uint64(code)]) if code < len(table) else code | _STANDALONE
            if entry & _IGNORED:
                continue
            if entry & _IN_WORD or (entry & _STANDALONE and not word):
                if not word:
                    is_counted = (entry & _LETTER != 0) & (follows_space | (entry & _STANDALONE != 0))
                    word_counts[0] += is_counted
                    word_counts[1] += is_counted & (entry & _UPPERCASE != 0)
                    follows_space = False
                word = (word + np.uint64(entry & _CODE_MASK)) * _MULTIPLIER
                if entry & _IN_WORD:
                    continue
            elif entry & _STANDALONE:
                position = start  # it ends the current word, and is then read again
            follows_space |= entry & _SPACE != 0
            if word:
                word = mix_bits(word)
                terms[count] = np.uint64(cell) << np.uint64(32) | word >> np.uint64(32)
                terms[count + 1] = np.uint64(cell) << np.uint64(32) | mix_bits(
                    previous * _MULTIPLIER + word
                ) >> np.uint64(32)
                count += 1 + (previous != 0)
                key, previous, word = key * _MULTIPLIER + word, word, np.uint64(0)
        keys[cell] = key
    return count


def tokenize_cells(cells: arrow.Array, is_missing: np.ndarray | None = None) -> Tokens:
    is_missing = np.zeros(len(cells), bool) if is_missing is None else is_missing
    text, offsets = arrow.text_buffers(cells)
    capacity = 2 * int(offsets[-1] - offsets[0]) + 2  # at most one word per byte, and two terms per word
    tokens = Tokens(np.empty(capacity, np.uint64), np.empty(len(cells), np.uint64), np.zeros(2, np.int64))
    count = _hash_terms(
        text, offsets, _build_character_table(128 if is_ascii(cells) else _TABLE_SIZE), is_missing, tokens
    )
    return tokens._replace(terms=tokens.terms[:count])


@cache
def _fold_character(character: str) -> str:
    entry = _classify_character(character) if ord(character) < _TABLE_SIZE else _STANDALONE
    if entry & _STANDALONE:
        return f" {character} "
    return chr(entry & _CODE_MASK) if entry & _IN_WORD else "" if entry & _IGNORED else " "


def list_terms(cell: str) -> list[str]:
    """Return the text of each term that `tokenize_cells` hashes for `cell`, in the same order."""
    words = list(filter(None, "".join(map(_fold_character, cell)).split(" ")))
    return words[:1] + [term for previous, word in pairwise(words) for term in (word, f"{previous} {word}")]
