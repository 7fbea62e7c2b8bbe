"""What `predict` and `evaluate` share: their arguments, and applying a model to streamed rows in threads."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import numpy as np

from mpisgd.cli.input_options import add_model_and_data, get_read_options
from mpisgd.data.loading import open_chunk_reader
from mpisgd.data.pipeline import map_ordered
from mpisgd.data.readers.sources import STANDARD_INPUT
from mpisgd.data.shard_builder import Chunk
from mpisgd.evaluation.prediction import check_threshold
from mpisgd.model import load_model
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.files import is_stream
from mpisgd.runtime.threads import limit_blas_threads, resolve_thread_count
from mpisgd.settings import validate_settings


def add_model_arguments(parser: argparse.ArgumentParser, labelled: bool) -> None:
    add_model_and_data(parser, labelled)
    add = parser.add_argument
    add("--threshold", type=float, metavar="P", help="predict the second of two classes from this probability up")
    add("--threads", type=int, metavar="N", help="threads per rank (default: the rank's part of the host's cores)")


def print_warnings(messages: list[str], communicator: Communicator) -> None:
    for message in messages if communicator.rank == 0 else ():
        print(f"mpisgd: warning: {message}", file=sys.stderr)


class ModelInput:
    """The model and the open data that `args` name. The constructor is collective."""

    def __init__(self, args: argparse.Namespace, labelled: bool, communicator: Communicator) -> None:
        with communicator.propagate_errors():
            self.model = model = load_model(args.model)
            check_threshold(model, args.threshold)
            requested = validate_settings({"threads": args.threads}).threads
        is_pipe = args.data[0] == STANDARD_INPUT or is_stream(args.data[0])  # reading ahead would delay its rows
        self._thread_count = resolve_thread_count(1 if is_pipe else requested, communicator)
        options, output_count = get_read_options(args), model.target_transform.output_count
        self.reader = open_chunk_reader(
            args.data, options, communicator, model.encoding, labelled, output_count, self._thread_count
        )
        self._communicator = communicator

    def map_scores[T](self, function: Callable[[Chunk, np.ndarray], T]) -> Iterator[T]:
        """Yield `function(chunk, scores)` for this rank's chunks, in order. It runs in several threads."""

        def score_chunk(chunk: Chunk) -> T:
            return function(chunk, self.model.compute_scores(chunk.features, offsets=chunk.offsets))

        with limit_blas_threads(1) if self.model.hidden else nullcontext():
            yield from map_ordered(score_chunk, self.reader, self._thread_count)

    def finish_reading(self) -> int:
        """Report levels that training never saw, and return the global row count. Collective."""
        row_count = self.reader.count_global_rows(self._communicator)
        print_warnings(self.reader.notes, self._communicator)
        return row_count
