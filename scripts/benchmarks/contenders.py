"""Running a task of mpisgd or of a peer in a worker. A failure becomes a note in the tables."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.cache import get_cached_json
from benchmarks.launching import SINGLE_THREAD_VARIABLES, CommandError, get_python_command, run_task
from benchmarks.timing import Measurement


def try_measurement(measure: Callable[..., Measurement], *arguments: Any, **options: Any) -> Measurement:
    try:
        return measure(*arguments, **options)
    except CommandError as error:
        return {"note": str(error)}


def run_mpisgd_task(rank_count: int, task: str, **arguments: Any) -> Measurement:
    return try_measurement(run_task, get_python_command("mpisgd", rank_count), f"mpisgd_tasks.{task}", **arguments)


def run_peer_task(task: str, variables: dict[str, str] | None = None, **arguments: Any) -> Measurement:
    return try_measurement(run_task, get_python_command("peers"), f"peer_tasks.{task}", variables, **arguments)


def time_peer_epoch(peer_name: str, workload: str) -> Measurement:
    run_worker = partial(run_peer_task, "time_epoch", peer_name=peer_name, workload=workload)
    if peer_name != "PyTorch DDP":
        return run_worker()
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        variables = SINGLE_THREAD_VARIABLES | {"RENDEZVOUS_FILE": f"{directory}/rendezvous"}
        first, _ = pool.map(run_worker, [variables | {"RANK": rank} for rank in "01"])
        return first


def get_search_results(workload: str) -> list[dict[str, Any]]:
    """Return the cached result of `search.search_settings`."""
    variables = SINGLE_THREAD_VARIABLES | {"OMP_WAIT_POLICY": "passive"}  # a spinning thread would count as CPU time
    search = partial(run_task, get_python_command("peers"), "search.search_settings", variables, workload=workload)
    return get_cached_json(f"searches/{workload}.json", search)
