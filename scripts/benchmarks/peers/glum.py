"""glum's IRLS and direct solvers, on a matrix in its own format."""

from functools import cache

import glum
import tabmat

from benchmarks.peers.peer import GetWeights, Peer, Problem, Settings
from benchmarks.peers.scikit import MAX_HESSIAN_SIZE

_FAMILIES = {"logistic": "binomial", "squared": "normal", "poisson": "poisson"}


@cache
def _convert_matrix(problem: Problem, dtype: str) -> tabmat.MatrixBase:
    """tabmat stores the dense columns of a sparse matrix separately."""
    X = problem.get_matrix(dtype, column_major=True)
    return tabmat.from_csc(X) if problem.is_sparse else tabmat.DenseMatrix(X)


class Glum(Peer):
    def list_variants(self) -> list[Settings]:
        problem = self.problem
        if problem.output_count > 1 or (problem.feature_count > MAX_HESSIAN_SIZE and not self.objective.l1):
            return []
        return [{"solver": "auto", "dtype": dtype} for dtype in problem.list_dtypes()]

    def prepare_data(self, settings: Settings) -> None:
        _convert_matrix(self.problem, settings["dtype"])

    def fit(self, settings: Settings, effort: int) -> GetWeights:
        objective = self.objective
        model = glum.GeneralizedLinearRegressor(
            family=_FAMILIES[objective.loss],
            alpha=objective.l1 + objective.l2,
            l1_ratio=float(objective.l1 > 0),
            solver=settings["solver"],
            max_iter=effort,
            gradient_tol=1e-8,
            force_all_finite=False,
        )
        model.fit(_convert_matrix(self.problem, settings["dtype"]), self.problem.y.astype(settings["dtype"]))
        return lambda: (model.coef_, model.intercept_)
