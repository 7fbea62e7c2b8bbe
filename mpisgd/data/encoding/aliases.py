"""Other notations of a level, which appear when a table passes through another program."""

from collections.abc import Sequence

_WORD_PAIRS = (("false", "true"), ("no", "yes"))
_BOOLEAN_PAIRS = (*_WORD_PAIRS, ("0", "1"), ("f", "t"), ("n", "y"))
BOOLEAN_WORDS = {word: value for pair in _WORD_PAIRS for value, word in enumerate(pair)}


def _fold_level(level: str) -> str:
    return level.lower().removesuffix(".0")


def merge_boolean_levels(levels: list[str]) -> list[str] | None:
    """Return one level per truth value if `levels` mixes true or false with 1 or 0, and otherwise None."""
    present = {_fold_level(level) for level in levels if level}
    if not (present <= {"false", "true", "0", "1"} and present & {"false", "true"} and present & {"0", "1"}):
        return None
    return [""] * ("" in levels) + ["False", "True"]


def list_aliases(levels: Sequence[str]) -> dict[str, int]:
    """Return other notations of `levels`, with the index of each: booleans, and codes without their zero padding."""
    if len(levels) <= 3:
        present = {_fold_level(level): index for index, level in enumerate(levels) if level}
        for pair in _BOOLEAN_PAIRS:
            if present.keys() == set(pair) or (pair in _WORD_PAIRS and present.keys() < set(pair)):
                return {
                    form: index
                    for level, index in present.items()
                    for other_pair in _BOOLEAN_PAIRS
                    for word in [other_pair[pair.index(level)]]
                    for form in (word, word.upper(), word.title())
                }
    unpadded: dict[str, list[int]] = {}
    for index, level in enumerate(levels):
        if level[:1] == "0" and level.isdigit():
            unpadded.setdefault(level.lstrip("0") or "0", []).append(index)
    return {text: indices[0] for text, indices in unpadded.items() if len(indices) == 1}
