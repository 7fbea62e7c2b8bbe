"""The program of a grid point's ranks: `python -m mpisgd.study.worker DIRECTORY GRID_POINT...`.

Rank 0 prints the runs or an expected error on stdout, and then every rank exits with status 0.
"""

import json
import sys
from pathlib import Path

from mpisgd.errors import InputError, MpisgdError
from mpisgd.runtime.communicator import Communicator, open_communicator
from mpisgd.study.config import GridPoint
from mpisgd.study.launching import RESULT_PREFIX, WorkerResult
from mpisgd.study.measuring import measure_point
from mpisgd.study.serialization import read_config
from mpisgd.study.storage import CONFIG_FILE


def main(directory: Path, point: GridPoint) -> None:
    communicator = Communicator()
    try:
        with open_communicator() as communicator:
            if communicator.size != point.rank_count:
                raise InputError("the launcher did not start the requested number of ranks")
            with communicator.propagate_errors():
                config = read_config(directory / CONFIG_FILE)[0]
            result = WorkerResult(measure_point(config, point, communicator))
    except MpisgdError as error:
        result = WorkerResult(error=str(error), is_input_error=isinstance(error, InputError))
    if communicator.rank == 0:
        sys.stdout.write(f"{RESULT_PREFIX}{json.dumps(vars(result))}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), GridPoint(*map(json.loads, sys.argv[2:])))
