"""Known terms of each row's score: an offset, and the logarithm of an exposure. Readers deliver their sum.

An encoding lists the roles that its model was trained with under "offsets", and all later input must supply them.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mpisgd.data.labels import LocationFormatter, check_rows, convert_numbers
from mpisgd.data.options import ReadOptions
from mpisgd.data.shard import Encoding
from mpisgd.errors import InputError, format_option

OFFSET_ROLES = OFFSET, EXPOSURE = "offset", "exposure"  # also the options' names


def convert_offsets(role: str, values: Any, row_count: int, name: str, location: LocationFormatter) -> np.ndarray:
    """Return the float64 term (row_count,) that the `values` of `role` add to the scores."""
    numbers = convert_numbers(values, row_count, name)
    is_valid = np.isfinite(numbers) & ((numbers > 0) | (role == OFFSET))
    expected = "finite" if role == OFFSET else "finite and positive"
    check_rows(is_valid, location, lambda row: f"the {role} must be {expected}, got {_format_value(numbers[row])}")
    return numbers if role == OFFSET else np.log(numbers)


def _format_value(number: float) -> str:
    return "a missing value" if np.isnan(number) else f"{number:g}"


def add_offsets(terms: Iterable[np.ndarray | None]) -> np.ndarray | None:
    """Return the sum of the `terms` that are not None, or None if there is none."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def list_given_roles(options: ReadOptions) -> list[str]:
    return [role for role in OFFSET_ROLES if getattr(options, role) is not None]


def record_roles(encoding: Encoding, roles: Iterable[str]) -> Encoding:
    """Return a copy of `encoding` that lists exactly `roles`. Without any, it has no key for them."""
    others, given = {key: value for key, value in encoding.items() if key != "offsets"}, set(roles)
    return others | {"offsets": [role for role in OFFSET_ROLES if role in given]} if given else others


def check_roles(given: list[str], encoding: Encoding, source_name: str, hint: str = "") -> None:
    """Raise InputError unless the roles `given` for `source_name` are those of the model's `encoding`."""
    expected = encoding.get("offsets", [])
    for role in OFFSET_ROLES:
        if role in given and role not in expected:
            raise InputError(f"{source_name}: {format_option(role)} does not apply: the model was trained without it")
        if role in expected and role not in given:
            hint = hint or f"Give it with {format_option(role)}."
            raise InputError(f"{source_name}: has no {role}, and the model was trained with one. {hint}")
