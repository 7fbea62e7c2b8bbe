"""The measurement of one grid point, on its ranks: a warm-up, then timed training sessions."""

import math
import platform
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import perf_counter, process_time

import numpy as np

from mpisgd import __version__
from mpisgd.data.digest import digest_bytes
from mpisgd.data.shard import Csr, Shard
from mpisgd.runtime.communicator import Communicator, load_mpi
from mpisgd.runtime.memory import get_peak_memory
from mpisgd.runtime.threads import get_usable_cores
from mpisgd.runtime.timing import Timer
from mpisgd.settings import Settings, validate_settings
from mpisgd.study.config import GridPoint, StudyConfig
from mpisgd.study.counting import CommunicationCounter
from mpisgd.study.interconnect import InterconnectModel
from mpisgd.study.scaling import STEP_PHASES
from mpisgd.study.serialization import Run
from mpisgd.study.shards import load_point_shard
from mpisgd.training.plan import resolve_plan
from mpisgd.training.preparation import prepare_dataset
from mpisgd.training.session import TrainingHooks, TrainingResult, TrainingSession

_WARM_UP_STEP_COUNT = 50
_EVALUATION_COUNT = 20  # per run, which sets the resolution of the time to the target
_TARGET_FACTOR = 1.05  # the default target objective, over the run's final one
_PHASES = ("prepare", "shuffle", "compute", "wait", "update", "full_batch", "evaluate", "total")


def _train_model(
    shard: Shard, settings: Settings, timer: Timer, communicator: Communicator
) -> tuple[TrainingSession, TrainingResult]:
    with timer.measure_phase("prepare"):
        data = prepare_dataset(shard, settings, communicator)
        session = TrainingSession(resolve_plan(settings, data), data)
    return session, session.run(TrainingHooks(timer))


def _aggregate_over_ranks(values: dict[str, float], communicator: Communicator) -> Run:
    """Return the minimum, mean and maximum of each value, under their stored column names."""
    by_rank = np.array(communicator.allgather(list(values.values())), np.float64)
    aggregates = {"least": by_rank.min(axis=0), "mean": by_rank.mean(axis=0), "most": by_rank.max(axis=0)}
    return {f"{name}_{key}": float(aggregates[key][index]) for index, name in enumerate(values) for key in aggregates}


def _get_processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.machine()


def _describe_placement(thread_count: int, communicator: Communicator) -> Run:
    affinities = communicator.allgather_on_host(get_usable_cores())
    rank_count, core_count = len(affinities), len(set().union(*affinities))
    per_host = np.array([1, core_count, rank_count * thread_count > core_count])
    host_count, total_core_count, oversubscribed_host_count = communicator.allreduce_sum(per_host / rank_count)
    vendor, version = load_mpi().get_vendor()
    return {
        "hosts": round(host_count),
        "cores": round(total_core_count),
        "threads": thread_count,
        "oversubscribed": int(oversubscribed_host_count > 0),
        "machine": _get_processor_name(),
        "mpi": f"{vendor} {'.'.join(map(str, version))}",
        "mpisgd": __version__,
    }


def _compute_step_seconds(aggregates: Run, step_count: int, steps_per_epoch: int) -> dict[str, float]:
    divisors = dict.fromkeys(STEP_PHASES, step_count)
    divisors["shuffle"] = math.ceil(step_count / steps_per_epoch) * steps_per_epoch  # it serves a whole epoch
    return {f"step_{phase}": aggregates[f"{phase}_mean"] / max(divisor, 1) for phase, divisor in divisors.items()}


def _time_run(shard: Shard, settings: Settings, config: StudyConfig, communicator: Communicator) -> Run:
    communicator.barrier()
    timer, initial_cpu_seconds = Timer(), process_time()
    session, result = _train_model(shard, settings, timer, communicator)
    seconds, step_count, row_count = timer.get_seconds(), timer.step_count, shard.row_range.global_row_count
    # MPI waits by polling, so a rank that has a core to itself uses all of it.
    cpu_fraction = (process_time() - initial_cpu_seconds) / seconds["total"]
    workload, features = session.describe_workload(), shard.features
    rank_values = {name: seconds.get(name, 0.0) for name in _PHASES} | {
        "allreduce": seconds["communicate"] - seconds["wait"],
        "cpu_share": cpu_fraction,
        "shard_rows": shard.row_range.row_count,
        "shard_bytes": sum(array.nbytes for array in (features[:3] if isinstance(features, Csr) else [features])),
        "largest_slice": workload.max_slice_size,
        "peak_memory": get_peak_memory(),
    }
    aggregates = _aggregate_over_ranks(rank_values, communicator)

    is_whole_fit, steps_per_epoch = settings.steps is None, session.plan.steps_per_epoch
    step, iteration_count = (
        _compute_step_seconds(aggregates, step_count, steps_per_epoch),
        result.step_count - step_count,
    )
    if is_whole_fit:
        rows_per_second = row_count * (step_count / steps_per_epoch + iteration_count) / aggregates["total_most"]
    else:
        rows_per_second = row_count / steps_per_epoch / sum(step.values())

    assert result.objective is not None
    target = _TARGET_FACTOR * result.objective if config.target_objective is None else config.target_objective
    history = [*result.history, {"seconds": seconds["total"], "objective": result.objective}]
    layers = session.export_model().layers
    return {
        "rows": row_count,
        "features": features.shape[1],
        "batch_size": session.plan.settings.batch_size,
        "whole_fit": int(is_whole_fit),
        "steps": step_count,
        "iterations": iteration_count,
        "reason": result.reason,
        "step_seconds": sum(step.values()),
        "rows_per_second": rows_per_second,
        "gflops": rows_per_second * workload.flops_per_row / 1e9,
        "objective": result.objective,
        "target_objective": target,
        "seconds_to_target": next((record["seconds"] for record in history if record["objective"] <= target), None),
        "digest": digest_bytes(b"".join(array.tobytes() for layer in layers for array in layer)),
        **step,
        **aggregates,
        "flops_per_row": workload.flops_per_row,
        "weights": workload.weight_count,
        "updated_weights": workload.updated_weight_count,
        "message_bytes": workload.message_bytes,
    }


def _run_warm_up(shard: Shard, settings: Settings, communicator: Communicator) -> Run:
    """Compile the kernels, open the connections and bring mapped rows into memory. Return the communication counts."""
    counter, timer = CommunicationCounter(communicator.comm), Timer()
    _train_model(
        shard, replace(settings, steps=settings.steps and min(settings.steps, _WARM_UP_STEP_COUNT)), timer, counter
    )
    return {
        "collectives": counter.call_counts["step"] / max(timer.step_count, 1),
        "reduced_bytes": counter.byte_counts["step"] / max(timer.step_count, 1),
        "other_collectives": counter.call_counts["other"],
        "other_bytes": counter.byte_counts["other"],
    }


def measure_point(config: StudyConfig, point: GridPoint, communicator: Communicator) -> list[Run]:
    """Return one row of runs.csv per repeat. Collective."""
    settings = validate_settings(config.settings | {"batch_size": point.batch_size, "threads": point.thread_count})
    start_time = perf_counter()
    shard = load_point_shard(config, point, settings.seed, communicator)
    shared = _aggregate_over_ranks({"load": perf_counter() - start_time}, communicator)
    shared |= _run_warm_up(shard, settings, communicator) | _describe_placement(point.thread_count, communicator)
    shared |= {"latency": None, "bandwidth": None}
    if communicator.size > 1 and not shared["oversubscribed"]:
        shared["latency"], shared["bandwidth"] = InterconnectModel.measure(communicator)
    if settings.steps:
        settings = replace(settings, check_every=math.ceil(settings.steps / _EVALUATION_COUNT))
    identity = {"cell": point.name, "ranks": communicator.size}
    return [
        identity | {"repeat": repeat} | _time_run(shard, settings, config, communicator) | shared
        for repeat in range(1, config.repeat_count + 1)
    ]
