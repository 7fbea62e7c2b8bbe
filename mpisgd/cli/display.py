"""What `train` shows: the plan, progress while it runs, and a closing summary."""

import sys
from time import perf_counter
from typing import Any

lazy from tqdm import tqdm

from mpisgd.data.shard import Csr
from mpisgd.runtime.memory import format_bytes
from mpisgd.selection.grid import VALUE_COUNT
from mpisgd.selection.session import SelectionSession
from mpisgd.settings import LOSS_PARAMETERS
from mpisgd.training.plan import TrainingPlan
from mpisgd.training.session import TrainingSession
from mpisgd.training.state import TrainingState

_LOG_INTERVAL = 10.0  # seconds between lines in a batch log


def _format_count(number: float, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,.{0 if number == int(number) else 2}f} {noun}{plural * (number != 1)}"


def _format_table(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:<10}{text}" for name, text in lines.items())


def describe_plan(session: TrainingSession) -> str:
    plan, data = session.plan, session.data
    settings, classes = plan.settings, data.target_transform.classes
    storage = "sparse" if isinstance(data.shard.features, Csr) else "dense"
    rows, features = _format_count(data.train.global_row_count, "row"), _format_count(plan.layer_sizes[0], "feature")
    shape = f"{rows} x {features}, {storage}"
    if data.valid is not None:
        shape += f"; {_format_count(data.valid.global_row_count, 'row')} to validate on"
    model = f"network {'-'.join(map(str, plan.layer_sizes))} ({settings.activation})" if settings.hidden else "linear"
    if classes is not None:
        model += f", {len(classes):,} classes"
    penalties = {"l2": f"{settings.l2:.3g}"} | ({"l1": f"{settings.l1:.3g}"} if settings.l1 else {})
    stages = []
    if isinstance(session, SelectionSession):
        penalties[session.path.name] = "to be selected"
        method = f"{session.fold_count} folds" if session.fold_count > 1 else "the validation rows"
        stages.append(
            f"a path of {_format_count(len(session.path.values) or VALUE_COUNT, 'value')}, scored on {method}"
        )
    model += f", loss {settings.loss}" + "".join(
        f" {value:g}" for name in LOSS_PARAMETERS if (value := getattr(settings, name))
    )
    model += "".join(f", {name} {value}" for name, value in penalties.items())
    if plan.sgd.step_count:
        per_epoch, length = _format_count(plan.steps_per_epoch, "step"), _format_count(plan.sgd.step_count, "step")
        stages.append(f"SGD with batch size {plan.sgd.batch_size:,}, {per_epoch} per epoch, {length} in all")
    if plan.has_full_batch_stage:
        stages.append("L-BFGS until converged")
    workers = f"{_format_count(data.communicator.size, 'rank')} of {_format_count(data.thread_count, 'thread')}"
    return _format_table(
        {
            "data": f"\n{'':<10}".join([shape, *data.shard.notes]),
            "model": f"{model}, scale {settings.scale}, {_format_count(plan.weight_count, 'weight')}",
            "plan": "; then ".join(stages),
            "memory": f"about {format_bytes(plan.memory_bytes)} per rank for rows, model and solver, on {workers}",
        }
    )


def _describe_selection(path: dict[str, Any]) -> str:
    values = path["values"]
    index = values.index(path["selected"])
    text = f"{path['parameter']} {values[index]:g} of {values[0]:g} to {values[-1]:g}, "
    if path["folds"] > 1:
        text += (
            f"with a cross-validated loss of {path['valid_loss'][index]:.6g} +- {path['valid_loss_error'][index]:.2g}"
        )
    else:
        text += f"with a validation loss of {path['valid_loss'][index]:.6g}"
    if index == 0 or (index == len(values) - 1 and values[index] > 0):
        text += f"; it is the {'smallest' if index else 'largest'} value, so one beyond the list may be better"
    return text


def describe_run(report: dict[str, Any]) -> str:
    settings, seconds, gap = report["settings"], report["seconds"], report["optimality_gap"]
    optimizer = f"auto ({report['rule']})" if settings["optimizer"] == "auto" else report["rule"]
    if report["epochs"]:
        optimizer += f", lr {report['rate']:.3g}, schedule {settings['schedule']}, seed {settings['seed']}"
    length = f"{_format_count(report['epochs'], 'epoch')} ({_format_count(report['steps'], 'step')})"
    if report["iterations"]:
        stages = _format_count(report["epochs"], "SGD epoch")
        stages += f" and {_format_count(report['iterations'], 'L-BFGS iteration')}"
        length = f"{_format_count(report['passes'], 'pass')}: {stages}"
    lines = {"selected": _describe_selection(report["path"])} if report["path"] else {}
    lines |= {
        "optimizer": optimizer,
        "stopped": f"{report['reason']}, after {length}",
        "objective": f"{report['objective']:.6g}" + ("" if gap is None else f", estimated optimality gap {gap:.2g}"),
        "time": f"{seconds['total']:.2f} s (load {seconds['load']:.2f}, compile {seconds['compile']:.2f})",
    }
    if scores := report["valid_scores"]:
        lines["valid"] = ", ".join(f"{name} {value:.6g}" for name, value in scores.items() if name != "rows")
    if report["rows_per_second"]:
        speed, fraction = report["rows_per_second"], report["communication_share"]
        lines["speed"] = f"{speed:,.0f} rows per second in SGD, {fraction:.0%} of that time in communication"
    return _format_table(lines)


class ProgressDisplay:
    """A bar on a terminal, and a plain line now and then elsewhere. The full-batch stage has no known length."""

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan = plan
        self._bar: Any = None
        self._was_sgd, self._next_line_time = None, 0.0

    _was_sgd: bool | None

    def __call__(self, state: TrainingState) -> None:
        plan, last = self._plan, state.history[-1] if state.history else {}
        is_sgd = not plan.has_full_batch_stage or (
            state.sgd_step_count < plan.sgd.step_count and not (state.iteration_count or state.path_status)
        )
        labels = {"objective": "objective", "optimality_gap": "gap", "valid_loss": "valid_loss"}
        values = [f"{label} {last[key]:.6g}" for key, label in labels.items() if key in last]
        epoch = state.sgd_step_count // plan.steps_per_epoch + 1
        status = state.path_status or ", ".join(
            [f"SGD epoch {epoch}" if is_sgd else f"L-BFGS iteration {state.iteration_count + 1}", *values]
        )
        count, total = (state.sgd_step_count, plan.sgd.step_count) if is_sgd else (state.iteration_count, None)
        if is_sgd != self._was_sgd:
            self.close()
            self._was_sgd, self._next_line_time = is_sgd, 0.0
        if sys.stderr.isatty():
            if self._bar is None:
                unit = " steps" if is_sgd else " iterations"
                self._bar = tqdm(initial=count, total=total, unit=unit, leave=False, dynamic_ncols=True)
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(count - self._bar.n)
        elif perf_counter() >= self._next_line_time:
            print(f"step {count:,} of {total:,}: {status}" if is_sgd else status, file=sys.stderr, flush=True)
            self._next_line_time = perf_counter() + _LOG_INTERVAL

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
