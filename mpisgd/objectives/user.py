"""The objective of a gradient function that the user wrote."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpisgd.data.dataset import Dataset
from mpisgd.data.sampler import BatchSampler
from mpisgd.errors import InputError
from mpisgd.objectives.objective import Objective, StepGradient
from mpisgd.objectives.weight_tree import WeightTree
from mpisgd.parameters.store import ParameterStore

Gradient = Callable[[Any, np.ndarray], tuple[Any, Any]]

_SUM_HINT = "Return the loss and gradient summed over `rows`, with no penalty: minimize divides by the batch size."


class UserObjective(Objective):
    """An exception in the user's function is held until the next collective, where every rank raises one."""

    def __init__(self, function: Gradient, tree: WeightTree, max_row_count: int, *arguments: Any) -> None:
        """`max_row_count` limits the rows of one call in an evaluation. `arguments` are those of Objective."""
        super().__init__(*arguments)
        self._function, self._tree, self.sum_type = function, tree, tree.dtype
        self._max_row_count = max_row_count

    def call_function(self, weights: np.ndarray, rows: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the summed loss and the flat gradient at the flat `weights`."""
        view = weights.astype(self.sum_type, copy=False).view()
        view.flags.writeable = False
        result = self._function(self._tree.unflatten(view), rows.astype(np.intp))
        if isinstance(result, tuple | list) and len(result) == 2 and np.ndim(result[0]) == 0:
            try:
                return float(result[0]), self._tree.flatten(result[1]) if len(rows) else np.zeros_like(view)
            except ValueError, TypeError:
                pass
        raise InputError(
            f"gradient(w, rows) must return a number and an array, or arrays, shaped as w: {self._tree.shapes}"
        )

    @contextmanager
    def _propagate_exceptions(self) -> Iterator[None]:
        exception = None
        try:
            yield
        except Exception as error:
            exception = error
        self.communicator.propagate_user_exception(exception, "the gradient")

    def bind_gradient(self, store: ParameterStore, sampler: BatchSampler, limits_gradient: bool) -> StepGradient:
        return _UserGradient(self, store, sampler)

    def compute_mean_loss(self, weights: np.ndarray, dataset: Dataset) -> float:
        rows, size, loss = dataset.list_rows(), self._max_row_count, 0.0
        with self._propagate_exceptions():
            loss = sum(self.call_function(weights, rows[i : i + size])[0] for i in range(0, len(rows), size))
        return sum(self.communicator.allgather(loss)) / dataset.global_row_count

    def check_gradient(self, weights: np.ndarray) -> None:
        """Test on a few rows that results are sums over rows, and that the gradient is the loss's (collective)."""
        rows = self.dataset.list_rows()[:: max(self.dataset.row_range.row_count // 8, 1)][:8]
        with self._propagate_exceptions():
            if len(rows):
                # Away from the initial weights, where a gradient may vanish or a loss have a kink.
                perturbation = 1e-3 * np.cos(np.arange(weights.size))
                weights = (weights * (1 + perturbation) + perturbation * (weights == 0)).astype(weights.dtype)
                self._check_additivity(weights, np.resize(rows, max(len(rows), 2)))
                self._check_finite_differences(weights, rows)

    def _check_additivity(self, weights: np.ndarray, rows: np.ndarray) -> None:
        total, *halves = (np.append(*self.call_function(weights, part)) for part in (rows, rows[::2], rows[1::2]))
        if not np.isfinite(total).all():
            raise InputError("the loss or its gradient is not finite at w0")
        for name, part in (("loss", slice(1)), ("gradient", slice(1, None))):
            magnitude = sum(np.linalg.norm(half[part]) for half in halves)
            if np.linalg.norm((total - halves[0] - halves[1])[part]) > 0.01 * magnitude:
                raise InputError(
                    f"the {name} of {len(rows)} rows is not the sum of that of their halves: is it a mean? {_SUM_HINT} "
                    "For a random gradient, such as with dropout, pass check_gradient=False."
                )

    def _check_finite_differences(self, weights: np.ndarray, rows: np.ndarray) -> None:
        loss, gradient = self.call_function(weights, rows)
        gradient, norm, differences = gradient.copy(), float(np.linalg.norm(gradient)), []
        for length in 10.0 ** -np.arange(1, 8):  # some length suits the precision and the curvature
            if not length * norm > 100 * np.finfo(weights.dtype).eps * abs(loss):
                break
            step = (length / norm * gradient).astype(weights.dtype)
            forward, backward = (self.call_function(weights + sign * step, rows)[0] for sign in (1, -1))
            differences.append((forward - backward) / length / 2)
            if abs(differences[-1] - norm) <= 0.1 * norm:
                return
        if differences:
            raise InputError(
                f"the gradient does not match the loss: along it, the loss has the derivative "
                f"{differences[len(differences) // 2]:.4g} and not {norm:.4g}. {_SUM_HINT} "
                "To skip this test, pass check_gradient=False."
            )


class _UserGradient(StepGradient):
    def __init__(self, objective: UserObjective, store: ParameterStore, sampler: BatchSampler) -> None:
        super().__init__(store, sampler)
        self._objective, self._exception = objective, None

    _exception: Exception | None

    def compute_gradient(self, step: int, due_level: int, interrupt: bool) -> None:
        rows = self.sampler.get_slice(step)
        try:
            loss, self.store.gradient_sums[:] = self._objective.call_function(self.store.weights, rows)
        except Exception as error:
            loss, self._exception, interrupt = 0.0, error, True
        self._set_batch_totals(loss, len(rows), interrupt)

    @contextmanager
    def run_steps(self) -> Iterator[None]:
        yield
        self._objective.communicator.propagate_user_exception(self._exception, "the gradient")
