"""A step of mpisgd.torch, against DistributedDataParallel on gloo, and on one rank against a plain loop."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from benchmarks.cache import PROJECT_DIRECTORY
from benchmarks.launching import MPI_LIBRARY, SINGLE_THREAD_VARIABLES, Command, get_python_command, run_task
from benchmarks.tables import find_fastest_peer, format_ratio, format_table, format_time
from benchmarks.timing import Measurements


class _Case(NamedTuple):
    model: str  # in torch_tasks.MODELS
    batch_size: int
    step_count: int  # of one timed run
    rank_count: int = 2
    link_rate: str = ""  # between two test hosts. Without it, the ranks share a host
    segment_size: str = ""  # of MPICH's TCP transport, if not its default


TITLE = "PyTorch modules"
FILE_NAME = "pytorch.json"
_CASES = {
    "small-mlp": _Case("small-mlp", 128, 300),
    "convolutional": _Case("convolutional", 128, 40),
    "transformer": _Case("transformer", 64, 30),
    "large-mlp": _Case("large-mlp", 256, 20),
    "convolutional-1gbit": _Case("convolutional", 128, 30, link_rate="1gbit"),
    "transformer-1gbit": _Case("transformer", 64, 25, link_rate="1gbit"),
    "large-mlp-1gbit": _Case("large-mlp", 1024, 10, link_rate="1gbit"),
    "large-mlp-1gbit-256k": _Case("large-mlp", 1024, 10, link_rate="1gbit", segment_size="256K"),
    "small-mlp-100mbit": _Case("small-mlp", 128, 25, link_rate="100mbit"),
    "small-mlp-alone": _Case("small-mlp", 128, 400, rank_count=1),
    "convolutional-alone": _Case("convolutional", 128, 40, rank_count=1),
}
WORKLOADS = list(_CASES)
_RUN_COUNT = 5
_SCRIPTS = PROJECT_DIRECTORY / "scripts/cluster"
_HOST_VARIABLES = {"UCX_TLS": "tcp,self", "GLOO_SOCKET_IFNAME": "eth0"}


@contextmanager
def _create_hosts(link_rate: str) -> Iterator[Command]:
    """Yield the command of Python on two test hosts."""
    environment = os.environ | {"MPISGD_TEST_PREFIX": f"benchmark{os.getpid()}"}
    hosts = subprocess.check_output([_SCRIPTS / "hosts.sh", "up", "2", link_rate], env=environment, text=True).strip()
    mpiexec, *arguments = get_python_command("mpisgd", 2)
    quote_for_ssh = [
        "bash",
        "-c",
        'exec "$0" "$1" "$(printf "%q " "${@:2}")"',
        _SCRIPTS / "ssh.sh",
        hosts.split(",")[0],
    ]
    try:
        yield [
            *quote_for_ssh,
            mpiexec,
            "-launcher",
            "ssh",
            "-launcher-exec",
            _SCRIPTS / "ssh.sh",
            "-hosts",
            hosts,
            *arguments,
        ]
    finally:
        subprocess.run([_SCRIPTS / "hosts.sh", "down"], env=environment, check=True)


def measure_workload(name: str, with_peers: bool) -> Measurements:
    model, batch_size, step_count, rank_count, link_rate, segment_size = _CASES[name]
    if link_rate and (os.geteuid() or MPI_LIBRARY != "mpich"):
        print(f"skipping {name}: test hosts need root and MPICH", file=sys.stderr)
        return {}
    variables = SINGLE_THREAD_VARIABLES | (_HOST_VARIABLES if link_rate else {})
    if segment_size:
        variables |= {"UCX_TCP_TX_SEG_SIZE": segment_size, "UCX_TCP_RX_SEG_SIZE": segment_size}
    launch = _create_hosts(link_rate) if link_rate else nullcontext(get_python_command("mpisgd", rank_count))
    with launch as command, tempfile.TemporaryDirectory() as directory:
        return run_task(
            command, "torch_tasks.time_steps", variables,
            model=model, batch_size=batch_size, step_count=step_count, run_count=_RUN_COUNT, with_peers=with_peers,
            store_path=str(Path(directory, "store")), uses_gpu=False,
        )  # fmt: skip


def format_report(results: dict[str, Measurements]) -> str:
    rows = []
    for name, row in results.items():
        case, own, peer = _CASES[name], row.get("mpisgd"), find_fastest_peer(row, set(row) - {"mpisgd"})
        ranks = f"2 hosts, {case.link_rate}" if case.link_rate else str(case.rank_count)
        ranks += f", {case.segment_size} segments" if case.segment_size else ""
        rows.append([case.model, ranks, str(case.batch_size), format_time(own), format_time(peer), peer["name"]])
        rows[-1].append(format_ratio(peer, own))
    header = ["module", "ranks", "batch", "mpisgd", "peer", "the peer's best settings", "speed-up"]
    return (
        "Time per step on synthetic rows, with one thread per rank. The method is in "
        f"[docs/pytorch.md](../../docs/pytorch.md#speed), and every run in [{FILE_NAME}]({FILE_NAME}).\n\n"
        + format_table(header, rows)
    )
