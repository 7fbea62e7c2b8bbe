"""The training loop. Every model, solver and interface goes through it."""

from mpisgd.runtime.timing import Timer
from mpisgd.solvers.mini_batch import MiniBatchSolver
from mpisgd.solvers.solver import Solver
from mpisgd.training.evaluator import Evaluator
from mpisgd.training.interrupts import InterruptHandler
from mpisgd.training.state import TrainingState


def run_training_loop(
    solver: Solver, state: TrainingState, evaluator: Evaluator | None, interrupts: InterruptHandler, timer: Timer
) -> str | None:
    """Advance `solver` until it ends or `state.reason` is set. Return the reason of an interrupt that stops the run."""
    is_interrupted = True
    while not (solver.stop_reason or state.reason):
        if is_interrupted and (reason := interrupts.handle_interrupts()):
            return reason
        step_count, is_interrupted, measurement = solver.advance(interrupts.state, timer)
        if isinstance(solver, MiniBatchSolver):
            state.sgd_step_count += step_count
        else:
            state.iteration_count += step_count
        if measurement and evaluator:
            with timer.measure_phase("evaluate"):
                evaluator.evaluate_progress(solver, measurement, timer.get_elapsed_seconds())
    return None
