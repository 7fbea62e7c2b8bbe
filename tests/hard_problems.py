"""A seeded family of hard synthetic problems, on which the default solver is compared with the reference solver.

    python tests/hard_problems.py [REGEX] [--seed N] [--cache DIRECTORY] [--set NAME=VALUE ...]

prints each problem's stop reason, passes, CPU seconds and optimality gap over the tolerance, and lists the failures.
"""

import argparse
import ast
import hashlib
import json
import pickle
import re
import sys
import time
import warnings
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import reference
from reference_solver import NONSMOOTH_LOSSES, build_problem, compute_optimum, compute_tolerance
from scipy import sparse

import mpisgd

# A design maps (rng, row_count, size) to features, and a function that draws the rows' true scores.


def make_independent(rng, row_count, size):
    X = rng.normal(size=(row_count, size))
    return X, lambda: X @ rng.normal(size=size)


def make_correlated_pair(rng, row_count, size):
    """Half of the signal is the difference of two columns with a correlation of 0.995."""
    X, difference = rng.normal(size=(row_count, size)), rng.normal(size=row_count)
    X[:, -1] = X[:, -2] + 0.1 * difference
    return X, lambda: difference + X @ rng.normal(size=size) / size**0.5


def make_random_walk(rng, row_count, size):
    increments, draw_scores = make_independent(rng, row_count, size)
    return increments.cumsum(1), draw_scores


def make_low_rank(rng, row_count, size):
    """Three factors dominate every column, and the signal is in the remainder."""
    remainder, draw_scores = make_independent(rng, row_count, size)
    return rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, size)) + 0.03 * remainder, draw_scores


def make_collinear(rng, row_count, size):
    """Duplicated columns, exact sums, a constant column and a zero column."""
    X = rng.integers(-8, 9, (row_count, size))
    constants = np.tile([7, 0], (row_count, 1))
    return np.hstack([X, X[:, :3], X[:, 1:] + X[:, :-1], constants]), lambda: X @ rng.normal(size=size)


def make_polynomial(rng, row_count, size):
    x = rng.uniform(1, 2, row_count)
    return x[:, None] ** np.arange(1, size + 1), lambda: np.sin(9 * x + rng.normal())


def make_offset_units(rng, row_count, size):
    """Means of up to 10,000 deviations, in units from 1e-3 to 1e3."""
    X, draw_scores = make_independent(rng, row_count, size)
    return (X + np.logspace(0, 4, size)) * rng.permutation(np.logspace(-3, 3, size)), draw_scores


def make_lognormal(rng, row_count, size):
    X = rng.lognormal(0, 2, (row_count, size))
    return X, lambda: X @ rng.normal(size=size)


def make_cauchy(rng, row_count, size):
    """The extreme values contradict the trend of the others."""
    X = rng.standard_cauchy((row_count, size))
    return X, lambda: (X / (1 + (X / 10) ** 2)) @ rng.normal(size=size)


def make_outlier(rng, row_count, size):
    """One value is a million deviations out, on the side where its row is fitted best."""
    X = rng.normal(size=(row_count, size))
    scores = X[:, 0] + X[:, 1:].sum(1) / size
    X[scores.argmax(), 0] = 999_999
    return X, lambda: scores


def encode_levels(levels, level_count):
    row_count = len(levels)
    return sparse.csr_array((np.ones(row_count), levels, np.arange(row_count + 1)), shape=(row_count, level_count))


def draw_zipf(rng, level_count, shape, exponent=1.1):
    probabilities = np.arange(1, level_count + 1) ** -exponent
    return rng.permutation(level_count)[rng.choice(level_count, shape, p=probabilities / probabilities.sum())]


def make_prices(rng, row_count, size):
    """Two prices whose difference matters, beside `size` levels."""
    opening, change = rng.normal(100, 20, row_count), rng.normal(size=row_count)
    levels = encode_levels(rng.integers(0, size, row_count), size)
    X = sparse.hstack([levels, np.column_stack([opening, opening + change])])
    return X, lambda: change * rng.choice([-1, 1]) + levels @ rng.normal(size=size)


def make_skewed_table(rng, row_count, size):
    """Heavy-tailed amounts, one of them mostly zero, beside mostly rare levels."""
    amounts = rng.lognormal(0, 2, (row_count, 3)) * (rng.random((row_count, 3)) < [1, 0.9, 0.2])
    levels = encode_levels(draw_zipf(rng, size, row_count), size)
    return sparse.hstack([amounts, levels]), lambda: amounts @ [0.3, -0.3, 0.1] + levels @ rng.normal(size=size)


def make_nested(rng, row_count, size):
    """Stores within cities within regions, and a second name for each store."""
    stores = draw_zipf(rng, size, row_count, 0.7)
    X = sparse.hstack([encode_levels(stores // group, size // group + 1) for group in (1, 1, 8, 64)])
    return X, lambda: X @ rng.normal(size=X.shape[1])


def make_clicks(rng, row_count, size):
    """Twelve categorical fields of 2 to `size` levels, in correlated pairs."""
    fields = []
    for level_count in np.geomspace(2, size, 6).astype(int):
        levels = draw_zipf(rng, level_count, row_count)
        copies = np.where(rng.random(row_count) < 0.95, levels, rng.permutation(levels))
        fields += [encode_levels(levels, level_count), encode_levels(copies, level_count)]
    X = sparse.hstack(fields)
    return X, lambda: X @ rng.normal(size=X.shape[1])


def make_text(rng, row_count, size):
    """Word counts of documents on 20 topics, whose lengths vary widely. Some documents are empty."""
    lengths = rng.lognormal(2.5, 1, row_count).astype(int)
    documents = np.repeat(np.arange(row_count), lengths)
    shifts = rng.integers(0, 20, row_count)[documents] * rng.integers(0, 2, len(documents))
    words = (draw_zipf(rng, size, len(documents)) + shifts) % size
    X = sparse.csr_array((np.ones(len(words)), (documents, words)), shape=(row_count, size))
    return X, lambda: X.sqrt() @ rng.normal(size=size)


def draw_targets(rng, draw_scores, loss, signal, bias, class_count, is_noisy):
    """Targets for scores with the typical magnitude `signal` and the median `bias`."""

    def draw_scaled_scores():
        scores = draw_scores()
        scores = scores - np.median(scores)
        return signal * scores / (np.quantile(abs(scores), 0.68) or 1)

    if class_count > 2:
        scores = np.column_stack([draw_scaled_scores() for _ in range(class_count)]) + np.linspace(0, bias, class_count)
        return (scores + is_noisy * rng.gumbel(size=scores.shape)).argmax(1)
    scores = draw_scaled_scores()
    if loss in reference.CLASSIFICATION_LOSSES:
        labels = (scores + bias + is_noisy * rng.logistic(size=len(scores)) > 0).astype(int)
        labels[[scores.argmin(), scores.argmax()]] = 0, 1
        return labels
    if loss in ("poisson", "gamma", "tweedie"):
        means = np.exp(np.clip(scores / 3, -8, 8) + bias)
        if loss == "gamma":
            return rng.gamma(2, means / 2)
        counts = rng.poisson(means).astype(float)
        return counts if loss == "poisson" else rng.gamma(counts)
    noise = rng.standard_t(1.5, len(scores)) if loss in ("huber", "quantile") else rng.normal(size=len(scores))
    return scores + bias + is_noisy * noise


SAMPLE_WEIGHTS = {
    "one-huge": lambda rng, row_count: np.where(np.arange(row_count) == row_count // 3, 1e6, 1),
    "lognormal": lambda rng, row_count: rng.lognormal(0, 4, row_count),
    "mostly-zero": lambda rng, row_count: 1.0 * (rng.random(row_count) < 0.1),
}
DATA_DEFAULTS = {"signal": 3, "bias": 0, "class_count": 2, "is_noisy": True, "weights": None, "is_sorted": False}


@dataclass
class HardProblem:
    design: object
    row_count: int
    size: int
    loss: str = "logistic"
    options: dict = field(default_factory=dict)  # keys of DATA_DEFAULTS, and the estimator's parameters

    @property
    def name(self):
        parts = [self.design.__name__.removeprefix("make_"), f"{self.row_count}x{self.size}", self.loss]
        return "/".join(parts + [f"{key}={value}" for key, value in self.options.items()])

    @property
    def settings(self):
        return {key: value for key, value in self.options.items() if key not in DATA_DEFAULTS}

    def make_data(self, seed=0):
        """Return X, y and sample_weight."""
        rng, options = np.random.default_rng([seed, zlib.crc32(self.name.encode())]), DATA_DEFAULTS | self.options
        X, draw_scores = self.design(rng, self.row_count, self.size)
        y = draw_targets(rng, draw_scores, self.loss, *map(options.get, ["signal", "bias", "class_count", "is_noisy"]))
        X = sparse.csr_array(X, dtype=np.float32) if sparse.issparse(X) else X.astype(np.float32)
        if options["is_sorted"]:
            X, y = X[np.argsort(y, stable=True)], np.sort(y)
        return X, y, options["weights"] and SAMPLE_WEIGHTS[options["weights"]](rng, self.row_count)


def list_problems():
    problems = []

    def add(designs, losses=("logistic",), **options):
        problems.extend(HardProblem(*design, loss, options) for design in designs for loss in losses)

    smooth = "logistic", "squared", "poisson"
    independent, pair = (make_independent, 5000, 20), (make_correlated_pair, 6000, 260)
    walk, low_rank = (make_random_walk, 4000, 60), (make_low_rank, 4000, 40)
    collinear, polynomial = (make_collinear, 3000, 12), (make_polynomial, 5000, 8)
    offset_units, lognormal, cauchy = (make_offset_units, 3000, 10), (make_lognormal, 8000, 8), (make_cauchy, 8000, 6)
    prices, skewed, nested = (make_prices, 20000, 300), (make_skewed_table, 15000, 400), (make_nested, 10000, 200)
    text, clicks = (make_text, 3000, 5000), (make_clicks, 15000, 2000)
    small_text, underdetermined = (make_text, 300, 600), (make_independent, 100, 400)

    every_loss = reference.CLASSIFICATION_LOSSES + reference.REGRESSION_LOSSES
    add([pair, walk, low_rank, collinear, polynomial, offset_units, lognormal, cauchy], every_loss)
    add([prices, skewed, nested, small_text, underdetermined], every_loss)
    add([text, clicks, (make_prices, 30000, 3000), (make_nested, 20000, 3000)], [*smooth, "squared-hinge", "huber"])
    add([(make_correlated_pair, 3000, 1100), (make_low_rank, 2000, 700), (make_random_walk, 2000, 700)], smooth[:2])

    add([(make_independent, 60000, 20), prices, clicks], smooth, signal=0.08)  # weak signal
    add([independent, nested], smooth[:2], signal=0)
    rare_class = [(make_independent, 60000, 20), skewed]
    add(rare_class, [*reference.CLASSIFICATION_LOSSES, "poisson"], signal=1.5, bias=-7)
    add([independent, prices], ["poisson"], bias=14, signal=1)  # large counts
    add([independent, walk], ["poisson"], signal=8)
    add([independent, low_rank, prices], ["squared"], signal=300)
    add([independent, walk, small_text], [*reference.CLASSIFICATION_LOSSES, "squared"], is_noisy=False)  # separable
    add([independent, skewed], smooth, is_sorted=True)
    add([(make_outlier, 2000, 1), (make_outlier, 40000, 6)], every_loss, signal=6)
    for weights in SAMPLE_WEIGHTS:
        add([(make_independent, 30000, 10), nested], [*smooth, "huber"], weights=weights)

    add([walk, lognormal, (make_prices, 5000, 40), small_text], reference.CLASSIFICATION_LOSSES[:1], class_count=5)
    add([(make_random_walk, 2000, 20), (make_nested, 2000, 30)], reference.CLASSIFICATION_LOSSES[1:], class_count=4)
    add([independent, (make_text, 2000, 2000)], class_count=12, bias=-8)
    add([(make_independent, 3000, 10)], class_count=300)
    add([(make_low_rank, 3000, 300)], class_count=10)

    add([pair, collinear, lognormal, prices, nested], smooth, l2=0)
    add([independent, underdetermined], ["logistic", "squared-hinge", "squared"], l2=0, is_noisy=False)
    add([independent], ["hinge", "huber"], l2=0)
    add([polynomial, low_rank, nested, small_text, underdetermined], smooth[:2], l2=1e-7)
    for l2 in (1, 1e4):
        add([walk, skewed], ["logistic", "hinge", "squared"], l2=l2)
    for l1 in (1e-4, 3e-3):
        add([walk, collinear, lognormal, prices, nested, small_text, underdetermined], smooth[:2], l1=l1)
    add([low_rank, skewed], ["hinge", "squared-hinge", "huber", "poisson"], l1=1e-3)
    add([text, pair], smooth[:2], l1=3e-4, l2=1e-4)
    add([(make_random_walk, 2000, 20), (make_text, 500, 200)], class_count=4, l1=1e-3)
    add([independent], smooth, l1=10)

    add([offset_units, lognormal, prices], smooth, scale="none")
    add([offset_units, skewed], smooth[:2], scale="maxabs")
    add([nested, text], smooth[:2], scale="standard")
    add([offset_units, polynomial, prices], smooth, intercept=False)
    add([walk, skewed, text], smooth, optimizer="lbfgs")
    add([pair, lognormal, nested, text], smooth, precision="float64", tol=1e-9)
    add([walk, nested], ["squared-hinge", "huber"], precision="float64", tol=1e-9)
    add([walk], smooth[:2], precision="float64", tol=1e-7, l1=1e-3)
    add([walk, skewed], smooth, init="random")

    glm = "gamma", "tweedie", "quantile"
    add([pair, walk, collinear, lognormal, cauchy, prices, skewed, nested, small_text, underdetermined], glm)
    add([independent, skewed], glm, weights="lognormal")
    add([walk, nested], glm, l1=1e-3)
    add([independent, prices], glm, signal=0.08)
    add([low_rank, nested], ["quantile"], quantile=0.98)
    add([low_rank, nested], ["tweedie"], tweedie_power=1.9, bias=-3)

    # Sizes around the powers of two, where vectors, batches, samples and blocks change.
    for row_count in (2, 3, 15, 17, 33, 1023, 1025, 4097, 8191, 8193, 2**14 + 1, 2**16 + 1, 2**17 - 1, 2**17 + 1):
        add([(make_correlated_pair, row_count, 5)], [smooth[row_count % 3 == 0]])
    # Enough work for a preconditioned SGD stage, and enough rows for its large batches.
    add([(make, 240_000, 12) for make in (make_correlated_pair, make_lognormal, make_outlier)], smooth)
    for size in (1, 15, 17, 63, 65, 127, 129, 255, 256, 257, 511, 513):
        add([(make_random_walk, 1500, size)], [smooth[size % 3]])
    for size in (253, 255, 509, 511, 1021, 1023, 2047):
        add([(make_prices, 10000, size)], [smooth[size % 3]])
    return problems


PROBLEMS = list_problems()
# Large enough that rows are sampled, and that passes and vector operations are split over ranks and threads.
IDENTITY_PROBLEMS = [
    HardProblem(make_cauchy, 140_000, 6, "squared", {"weights": "lognormal", "is_sorted": True}),
    HardProblem(make_low_rank, 9000, 600, "logistic"),
    HardProblem(make_random_walk, 10_000, 40, "logistic", {"class_count": 5, "patience": 3}),
    HardProblem(make_skewed_table, 40_000, 3000, "poisson", {"precision": "float64"}),
    HardProblem(make_clicks, 70_000, 100_000, "logistic"),
    HardProblem(make_text, 4000, 30_000, "logistic", {"class_count": 12}),
    HardProblem(make_text, 20_000, 5000, "logistic", {"l1": 3e-4}),
]


@dataclass
class Outcome:
    reason: str
    pass_count: int
    seconds: float
    relative_gap: float  # (F - F*) / tolerance
    failure: str | None


def load_optimum(problem, settings, start, cache_directory):
    """`compute_optimum`, cached by the problem's digest."""
    if cache_directory is None:
        return compute_optimum(problem, settings, start)
    key = hashlib.sha256(pickle.dumps((vars(problem), settings["tol"], settings["precision"]))).hexdigest()
    if not (path := cache_directory / key).exists():
        cache_directory.mkdir(exist_ok=True)
        path.write_text(json.dumps(compute_optimum(problem, settings, start)))
    return json.loads(path.read_text())


def check_problem(hard_problem, seed=0, cache_directory=None, **overrides):
    """Fit `hard_problem`. No run may claim convergence falsely, and smooth, L2-penalised problems must converge."""
    data = hard_problem.make_data(seed)
    estimator = reference.make_estimator(hard_problem.loss, **hard_problem.settings | overrides)
    start_time = time.process_time()
    with warnings.catch_warnings(action="ignore", category=mpisgd.ConvergenceWarning):
        estimator.fit(*data)
    seconds, settings, reason = time.process_time() - start_time, estimator.settings_, estimator.stop_reason_
    problem, w = build_problem(estimator.model_, settings, *data)
    objective, (optimum, baseline) = problem.compute_objective(w), load_optimum(problem, settings, w, cache_directory)
    tolerance = compute_tolerance(problem, settings, optimum, baseline)

    failure = None
    if reason == "converged" and not objective - optimum <= tolerance:
        failure = "false convergence"
    elif reason != "converged" and settings["l2"] and not settings["l1"] and problem.loss not in NONSMOOTH_LOSSES:
        failure = "not converged"
    elif not abs(estimator.objective_ - objective) <= max(tolerance, 1e-4 * objective):
        failure = f"reported objective {estimator.objective_:.7g} instead of {objective:.7g}"
    return Outcome(reason, estimator.n_iter_, seconds, (objective - optimum) / tolerance, failure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects problems by name")
    parser.add_argument("--seed", type=int, default=0, help="of the data")
    parser.add_argument("--cache", type=Path, help="a directory for the reference optima")
    parser.add_argument("--set", nargs="+", default=[], help="estimator parameters, as NAME=PYTHON_LITERAL")
    arguments = parser.parse_args()
    overrides = {name: ast.literal_eval(value) for name, value in (item.split("=") for item in arguments.set)}
    outcomes, failures = [], []
    for problem in PROBLEMS:
        if not re.search(arguments.pattern, problem.name):
            continue
        try:
            outcome = check_problem(problem, arguments.seed, arguments.cache, **overrides)
        except (mpisgd.MpisgdError, AssertionError) as error:
            outcome = Outcome("error", 0, 0, np.nan, str(error))
        line = (
            f"{problem.name:68} {outcome.reason:10} {outcome.pass_count:5} passes {outcome.seconds:6.2f} s  "
            f"gap/tolerance {outcome.relative_gap:<9.2g} {outcome.failure or ''}"
        )
        print(line, flush=True)
        outcomes.append(outcome)
        failures += [line] * bool(outcome.failure)
    pass_counts = [outcome.pass_count for outcome in outcomes]
    print(
        f"\n{len(outcomes)} problems, {sum(outcome.reason == 'converged' for outcome in outcomes)} converged, "
        f"median {np.median(pass_counts):g} and at most {max(pass_counts)} passes, "
        f"{sum(outcome.seconds for outcome in outcomes):.1f} s, {len(failures)} failures",
        *failures,
        sep="\n",
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
