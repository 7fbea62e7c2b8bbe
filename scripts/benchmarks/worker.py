"""One task in a new process: `python -m benchmarks.worker MODULE.FUNCTION JSON_ARGUMENTS RESULT_PATH`."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path


def main(task: str, arguments: str, result_path: str) -> None:
    module_name, function_name = task.rsplit(".", 1)
    result = getattr(import_module(f"benchmarks.{module_name}"), function_name)(**json.loads(arguments))
    # Every rank has an equivalent result, so the last rename wins.
    temporary_path = Path(f"{result_path}.{os.getpid()}")
    temporary_path.write_text(json.dumps(result))
    temporary_path.replace(result_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
