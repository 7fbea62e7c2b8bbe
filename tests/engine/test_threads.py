"""A linear model's bytes do not depend on the number of threads."""

import pytest
from hard_problems import IDENTITY_PROBLEMS
from reference import make_estimator
from resuming import summarize_result


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
@pytest.mark.parametrize("length", [{}, {"epochs": 2, "batch_size": 4096}], ids=["default", "sgd"])
@pytest.mark.parametrize("problem", IDENTITY_PROBLEMS, ids=lambda problem: problem.name)
def test_model_is_identical_for_any_thread_count(problem, length):
    data = problem.make_data()
    serial, *threaded = (
        summarize_result(make_estimator(problem.loss, threads=count, **problem.settings, **length).fit(*data))
        for count in (1, 2, 3)
    )
    assert threaded == [serial, serial]
