"""A disk cache for compiled kernels that is safe when many ranks start at once.

numba's own cache keeps an index file that concurrent writers corrupt, lives beside the source, and
misses edits to a callee in another file. Here each compiled signature is one file, named by a hash of
everything that it depends on and published by a rename, so there is no shared state to race on.
"""

import hashlib
import os
import pickle
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from mpisgd.errors import InputError
from mpisgd.runtime.files import atomic_write

# Not `lazy from`: no kernel uses such a module, and whether it has been loaded varies from run to run.
_IMPORT_PATTERN = re.compile(rb"^from (mpisgd[\w.]*) import (.*)", re.MULTILINE)


def get_cache_directory() -> Path:
    """Return $MPISGD_CACHE_DIR, or mpisgd under the user's cache directory."""
    if directory := os.environ.get("MPISGD_CACHE_DIR"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mpisgd")


@cache
def _hash_source(module: str) -> str:
    """Return a hash of the source of `module` and of the package's modules that it imports, transitively."""
    source = Path(sys.modules[module].__file__ or "").read_bytes()
    digest = hashlib.sha256(source)
    for package, names in _IMPORT_PATTERN.findall(source):
        for name in [package, *(package + b"." + name for name in re.findall(rb"\w+", names))]:
            if name.decode() in sys.modules and name.decode() != module:
                digest.update(_hash_source(name.decode()).encode())
    return digest.hexdigest()


class KernelCache(caching.NullCache):
    """numba's cache protocol for one function. It also counts the time spent loading and compiling."""

    seconds = 0.0  # over all kernels of this process
    _depth = 0  # a kernel's callees compile inside its own interval
    _start_time = 0.0

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _get_entry_path(self, signature: Any, context: Any) -> Path:
        module, name = self._function.__module__, self._function.__qualname__
        versions = (sys.version, numba.__version__, np.__version__, numba.config.BOUNDSCHECK)
        key = (_hash_source(module), module, name, signature, context.codegen().magic_tuple())
        return get_cache_directory() / f"{name}-{hashlib.sha256(repr((versions, key)).encode()).hexdigest()[:32]}"

    @classmethod
    def _update_timer(cls, depth_change: int) -> None:
        if cls._depth == 0:
            cls._start_time = time.perf_counter()
        cls._depth += depth_change
        if cls._depth == 0:
            cls.seconds += time.perf_counter() - cls._start_time

    def load_overload(self, signature: Any, context: Any) -> Any:
        self._update_timer(+1)
        try:
            entry = self._get_entry_path(signature, context).read_bytes()
        except OSError:
            return None
        if hashlib.sha256(entry[32:]).digest() != entry[:32]:
            return None
        # Only the runtime: numba's `context.refresh()` would import its whole compiler, at each start.
        rtsys.initialize(context)
        result = compiler.CompileResult._rebuild(context, *pickle.loads(entry[32:]))
        self._update_timer(-1)
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            raise TypeError(f"{self._function.__qualname__} holds an address or a large global array")
        payload = serialize.dumps(result._reduce())
        with suppress(OSError, InputError):  # without a writable directory, every run compiles
            get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self._get_entry_path(signature, result.target_context)) as file:
                file.write(hashlib.sha256(payload).digest() + payload)
        self._update_timer(-1)
