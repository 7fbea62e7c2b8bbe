"""A state dictionary as bytes, without pickles: a NumPy .npz of a JSON tree and the arrays that it refers to."""

import io
import json
import zlib
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mpisgd.errors import InputError

_SEQUENCE_TYPES = {"list": list, "tuple": tuple, "set": set}


def view_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Return a dense tensor's bytes on the host, in C order. NumPy lacks some of PyTorch's dtypes."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()  # a single element may have any stride


def compute_checksums(tree: Any) -> list[int]:
    """Return a checksum of each tensor in nested containers."""
    if isinstance(tree, torch.Tensor):
        values = tree if tree.layout == torch.strided else tree.to_sparse_coo()._values()
        return [zlib.crc32(view_bytes(values))]
    items = tree.values() if isinstance(tree, Mapping) else tree if isinstance(tree, tuple | list) else ()
    return [checksum for item in items for checksum in compute_checksums(item)]


def _format_name(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def pack_state(state: Any) -> np.ndarray:
    """Return the uint8 encoding of `state`: tensors, arrays, numbers and strings, in nested containers."""
    arrays: dict[str, Any] = {}

    def add_array(array: np.ndarray | np.generic) -> str:
        arrays[name := f"array_{len(arrays)}"] = array
        return name

    def encode(value: Any) -> Any:
        match value:
            case np.ndarray() | np.generic():
                return ["array" if isinstance(value, np.ndarray) else "scalar", add_array(value)]
            case None | bool() | int() | float() | str():
                return value
            case torch.Tensor() if value.layout == torch.strided:
                return ["tensor", add_array(view_bytes(value)), _format_name(value.dtype), list(value.shape)]
            case torch.Tensor():  # duplicate indices stay, since summing them would round
                parts = (sparse := value.to_sparse_coo())._indices(), sparse._values()
                return ["sparse", *map(encode, parts), _format_name(value.layout), list(value.shape)]
            case dict():
                items = [[encode(key), encode(item)] for key, item in value.items()]
                return ["counter" if isinstance(value, Counter) else "dict", items]
            case deque():
                return ["deque", list(map(encode, value)), value.maxlen]
        for name, sequence_type in _SEQUENCE_TYPES.items():
            if isinstance(value, sequence_type):
                return [name, list(map(encode, value))]
        raise InputError(f"a state_dict holds a {type(value).__name__}, which cannot be stored without a pickle")

    tree = json.dumps(encode(state)).encode()
    np.savez(file := io.BytesIO(), tree=np.array(tree), allow_pickle=False, **arrays)
    return np.frombuffer(file.getbuffer(), np.uint8)


def unpack_state(packed: np.ndarray) -> Any:
    """Return the state that `pack_state` encoded, with its tensors on the CPU."""
    arrays = np.load(io.BytesIO(packed.data))

    def decode(node: Any) -> Any:
        match node:
            case ["array", name]:
                return arrays[name]
            case ["scalar", name]:
                return arrays[name][()]
            case ["tensor", name, dtype, shape]:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
                view_bytes(tensor)[:] = arrays[name]
                return tensor
            case ["sparse", indices, values, layout, shape]:
                tensor = torch.sparse_coo_tensor(decode(indices), decode(values), shape, check_invariants=True)
                return tensor if layout == "sparse_coo" else tensor.to_sparse(layout=getattr(torch, layout))
            case ["dict" | "counter" as name, items]:
                mapping = {decode(key): decode(item) for key, item in items}
                return Counter(mapping) if name == "counter" else mapping
            case ["deque", items, max_length]:
                return deque(map(decode, items), max_length)
            case [name, items]:
                return _SEQUENCE_TYPES[name](map(decode, items))
        return node

    return decode(json.loads(arrays["tree"].item()))
