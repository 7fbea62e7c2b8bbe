"""Clients of the Slurm and the test hosts of scripts/cluster. The fixtures are in tests/cluster/conftest.py."""

import re
import shlex

from launching import ROOT, run_process, wait_until

SCRIPTS = ROOT / "scripts" / "cluster"
SSH = SCRIPTS / "ssh.sh"
BLOCKING_MPISGD = ROOT / "tests" / "cluster" / "blocking_mpisgd.py"


def run_on_host(host, *command, **options):
    """`run_process` on a test host."""
    return run_process(SSH, host, shlex.join(map(str, command)), **options)


def wait_for_ranks(directory, state):
    """Wait until both ranks of a job of blocking_mpisgd.py are `blocked`, or `signalled`."""
    wait_until(lambda: len(list(directory.glob(f"{state} *"))) == 2, f"the ranks to be {state}")


class Slurm:
    def run_command(self, *command, **options):
        return run_process(SCRIPTS / "slurm.sh", "run", *command, **options)

    def submit(self, *arguments, **options):
        """`sbatch ARGUMENTS`. Returns the job's number."""
        return self.run_command("sbatch", "--parsable", *arguments, **options).stdout.strip()

    def get_job_fields(self, job):
        """Return the one-word fields of `scontrol show job`, such as JobState, ExitCode and Restarts."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run_command("scontrol", "show", "job", job).stdout))

    def wait_for_job(self, job, timeout=180):
        """Wait for the job, or one task of an array such as 7_1, to end. Returns its fields."""
        final_states = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        wait_until(lambda: self.get_job_fields(job)["JobState"] in final_states, f"job {job} to end", timeout)
        return self.get_job_fields(job)
