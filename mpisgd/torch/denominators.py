"""What the mean of one of PyTorch's own losses divides by."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mpisgd.errors import InputError

_LABEL_LOSSES = functional.cross_entropy, functional.nll_loss, nn.CrossEntropyLoss.forward, nn.NLLLoss.forward


class LabelDenominator:
    """The summed class weights of the labels that are not ignored."""

    def __init__(self, weight: torch.Tensor | None, ignore_index: int) -> None:
        self._class_weights = None if weight is None else weight.detach().cpu().double().numpy()
        self._ignore_index = ignore_index

    def __call__(self, target: torch.Tensor) -> float:
        if target.is_floating_point():  # class probabilities, along dimension 1
            return target.numel() / target.shape[1]
        labels = target.cpu().numpy()
        is_counted = labels != self._ignore_index
        if self._class_weights is None:
            return int(np.count_nonzero(is_counted))
        return self._class_weights[labels[is_counted]].sum()

    def equals_row_count(self, target: torch.Tensor) -> bool:
        """Return whether it is the row count for any rows of `target`."""
        return self._class_weights is None and target.ndim == 1 and not (target == self._ignore_index).any()


def infer_denominator(loss_function: Any) -> LabelDenominator | None:
    """Return that of cross-entropy or negative log-likelihood, or None. Raise InputError if the loss is no mean."""
    function, options = loss_function, {}
    if isinstance(loss_function, partial):
        function, options = loss_function.func, loss_function.keywords
    elif isinstance(loss_function, nn.Module) and type(loss_function).forward.__module__.startswith("torch.nn."):
        names = "weight", "ignore_index", "reduction"
        function = type(loss_function).forward
        options = {name: getattr(loss_function, name) for name in names if hasattr(loss_function, name)}
    if (reduction := options.get("reduction")) in ("sum", "none"):
        raise InputError(f"loss_function must return a mean, but it has reduction={reduction!r}")
    if function not in _LABEL_LOSSES:
        return None
    return LabelDenominator(options.get("weight"), options.get("ignore_index", -100))
