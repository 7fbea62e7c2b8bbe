"""The flat gradient buffer, and its division into buckets."""

from itertools import groupby
from typing import NamedTuple

import torch

_MIN_BUCKET_BYTES, _MAX_BUCKET_BYTES, _BUCKET_COUNT = 2**19, 2**25, 16
_ALIGNMENT = 64  # bytes, of each gradient


class Bucket(NamedTuple):
    values: torch.Tensor  # a flat float32 or float64 part of the buffer
    gradients: dict[int, torch.Tensor]  # views of `values` with their parameters' shapes, by parameter index


def get_sum_type(parameter: torch.Tensor) -> torch.dtype:
    """MPI has no 16-bit floats, and their sums would lose precision."""
    return torch.promote_types(parameter.dtype, torch.float32)


def _count_bytes(parameter: torch.Tensor) -> int:
    return max(-(-parameter.numel() * get_sum_type(parameter).itemsize // _ALIGNMENT), 1) * _ALIGNMENT


def _view_gradient(memory: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """The view has the parameter's memory format, as fused optimizers require."""
    strides = torch.empty_like(parameter, device="meta").stride()
    return memory.view(get_sum_type(parameter)).as_strided(parameter.shape, strides)


def create_buckets(parameters: dict[int, torch.Tensor], device: torch.device) -> list[Bucket]:
    """Return buckets from the last parameter to the first, which is about the order of a backward pass."""
    sizes = {index: _count_bytes(parameter) for index, parameter in parameters.items()}
    buffer = torch.zeros(sum(sizes.values()), dtype=torch.uint8, device=device)
    capacity = min(max(len(buffer) // _BUCKET_COUNT, _MIN_BUCKET_BYTES), _MAX_BUCKET_BYTES)

    def get_real_type(index: int) -> torch.dtype:
        return get_sum_type(parameters[index]).to_real()

    buckets, start, stop = [], 0, 0
    order = sorted(parameters, key=lambda index: (get_real_type(index).itemsize, -index))
    for dtype, group in groupby(order, get_real_type):
        indices, gradients = list(group), {}
        for index in indices:
            gradients[index] = _view_gradient(buffer[stop : stop + sizes[index]], parameters[index])
            stop += sizes[index]
            if stop - start >= capacity or index == indices[-1]:
                buckets.append(Bucket(buffer[start:stop].view(dtype), gradients))
                start, gradients = stop, {}
    return buckets or [Bucket(buffer.view(torch.float32), {})]
