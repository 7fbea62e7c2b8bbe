"""The user's weights, as one array or as nested dictionaries and lists of arrays, and their flat form."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mpisgd.errors import InputError


def _is_container(node: Any) -> bool:
    """A list of numbers, also a nested one, is an array."""
    if isinstance(node, list | tuple):
        return any(_is_container(item) or getattr(item, "ndim", 0) for item in node)
    return isinstance(node, Mapping)


def _map_leaves(function: Callable[[Any], Any], node: Any, is_container: Callable[[Any], bool]) -> Any:
    if not is_container(node):
        return function(node)
    if isinstance(node, Mapping):
        return {key: _map_leaves(function, item, is_container) for key, item in node.items()}
    return getattr(node, "_make", type(node))(_map_leaves(function, item, is_container) for item in node)


def _is_branch(node: Any) -> bool:
    return not isinstance(node, np.ndarray)


def _iterate_leaves(template: Any, node: Any) -> Iterator[Any]:
    """Yield the parts of `node` that correspond to the arrays of `template`. Raise ValueError if they do not match."""
    if not _is_branch(template):
        if np.shape(node) != template.shape:
            raise ValueError
        yield node
    elif isinstance(template, dict):
        if not isinstance(node, Mapping) or node.keys() != template.keys():
            raise ValueError
        for key, item in template.items():
            yield from _iterate_leaves(item, node[key])
    else:
        for item, part in zip(template, node, strict=True):
            yield from _iterate_leaves(item, part)


class WeightTree:
    """The structure of `w0`. The flat weights are float32 if all its float arrays are, and otherwise float64."""

    def __init__(self, w0: Any) -> None:
        self._template = _map_leaves(np.asarray, w0, _is_container)
        leaves = list(_iterate_leaves(self._template, self._template))
        originals = _iterate_leaves(self._template, w0)
        float_types = {item.dtype.name for item in originals if hasattr(item, "dtype") and item.dtype.kind == "f"}
        self.dtype = np.dtype(np.float32 if float_types == {"float32"} else np.float64)
        is_numeric = all(leaf.dtype.kind in "biu" or leaf.dtype.name in ("float32", "float64") for leaf in leaves)
        if not (is_numeric and any(leaf.size for leaf in leaves) and all(np.isfinite(leaf).all() for leaf in leaves)):
            raise InputError("w0 must hold finite float32 or float64 numbers")
        self._bounds = list(pairwise(accumulate((leaf.size for leaf in leaves), initial=0)))
        self.initial_weights = self.flatten(self._template).astype(self.dtype)
        self.shapes = _map_leaves(np.shape, self._template, _is_branch)

    def describe_shapes(self) -> Any:
        """Return a JSON value that identifies the structure."""
        return repr(self.shapes) if _is_branch(self._template) else list(self.shapes)

    def flatten(self, tree: Any) -> np.ndarray:
        """Raise ValueError or TypeError unless `tree` has the structure of `w0`. The result may be a view of it."""
        leaves = [np.ravel(leaf) for leaf in _iterate_leaves(self._template, tree)]
        return leaves[0] if len(leaves) == 1 else np.concatenate(leaves)

    def unflatten(self, flat: np.ndarray) -> Any:
        """Return the structure of `w0` as views of `flat`. A float32 array among float64 ones is a copy."""
        if not _is_branch(self._template):
            return flat.reshape(self.shapes)
        bounds = iter(self._bounds)

        def take_leaf(leaf: np.ndarray) -> np.ndarray:
            view = flat[slice(*next(bounds))].reshape(leaf.shape)
            return view.astype(np.float32, copy=False) if leaf.dtype == np.float32 else view

        return _map_leaves(take_leaf, self._template, _is_branch)
