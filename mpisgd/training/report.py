"""The report of a run, which `--report` writes (docs/formats.md)."""

import math
from typing import Any

from mpisgd import __version__
from mpisgd.runtime.memory import get_peak_memory
from mpisgd.runtime.timing import STEP_PHASES, Timer
from mpisgd.training.evaluator import count_epochs
from mpisgd.training.session import TrainingResult, TrainingSession

FORMAT_VERSION = 1


def create_report(
    session: TrainingSession, result: TrainingResult, timer: Timer, valid_scores: dict[str, float] | None = None
) -> dict[str, Any]:
    """Return JSON values. `seconds` are the means over the ranks (collective)."""
    plan, communicator, row_count = session.plan, session.data.communicator, session.data.train.global_row_count
    rank_seconds, peak_memories = zip(*communicator.allgather((timer.get_seconds(), get_peak_memory())), strict=True)
    by_phase = {name: [seconds[name] for seconds in rank_seconds] for name in rank_seconds[0]}
    seconds = {name: math.fsum(values) / len(values) for name, values in by_phase.items()}
    step_seconds = max(sum(seconds[name] for name in STEP_PHASES), 1e-9)
    return {
        "format_version": FORMAT_VERSION,
        "mpisgd": __version__,
        "rows": row_count,
        "features": plan.layer_sizes[0],
        "weights": plan.weight_count,
        "ranks": communicator.size,
        "threads": session.data.thread_count,
        "epochs": count_epochs(result.step_count - result.iteration_count, plan.steps_per_epoch),
        "iterations": result.iteration_count,
        "passes": result.pass_count,
        "steps": result.step_count,
        "steps_in_this_run": timer.step_count + timer.iteration_count,
        "reason": result.reason,
        "objective": result.objective,
        "optimality_gap": result.optimality_gap,
        "warning": result.warning,
        "settings": plan.settings.values(),
        "rule": plan.sgd.optimizer.name if plan.sgd.step_count else "lbfgs",
        "rate": result.learning_rate,
        "rows_per_second": timer.step_count * row_count / plan.steps_per_epoch / step_seconds,
        "communication_share": seconds["communicate"] / step_seconds,
        "peak_memory": max(peak_memories),
        "seconds": seconds,
        "seconds_least": {name: min(values) for name, values in by_phase.items()},
        "seconds_most": {name: max(values) for name, values in by_phase.items()},
        "valid_scores": valid_scores,
        "path": session.summarize_path(),
        "history": result.history,
    }
