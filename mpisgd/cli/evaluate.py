"""Evaluate a model on labelled data.

    mpisgd evaluate model.npz test.csv
    mpiexec -n 4 mpisgd evaluate model.npz 'logs/*.tsv' --json

A classifier gets its mean loss, accuracy, precision, recall, F1 and confusion matrix and, with two classes,
the area under the ROC curve and the average precision. A regressor gets its mean loss, RMSE, R2 and MAE.
Models with a likelihood get the explained deviance. The loss excludes the penalty.
A table's columns are matched to the model's by name, and the target is the column that it was trained on.
The data is streamed, so it need not fit in memory. In one process, - reads standard input.
"""

import argparse
import json
import math

from mpisgd.cli.context import CommandContext
from mpisgd.cli.model_input import ModelInput, add_model_arguments, print_warnings
from mpisgd.evaluation.scoring import Evaluation, ScoredChunk, evaluate_model
from mpisgd.runtime.text_table import format_table

_MAX_PRINTED_CLASS_COUNT = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, labelled=True)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with null for an undefined metric")


def _format_value(value: float) -> str:
    return str(value) if isinstance(value, int) else "undefined" if math.isnan(value) else f"{value:.6g}"


def _format_evaluation(evaluation: Evaluation, class_names: list[str], as_json: bool) -> str:
    matrix = evaluation.confusion_matrix
    rows = (
        []
        if matrix is None
        else (matrix if (matrix % 1).any() or matrix.max() > 2**53 else matrix.astype(int)).tolist()
    )
    if as_json:
        metrics = {name: value if math.isfinite(value) else None for name, value in evaluation.metrics.items()}
        return json.dumps(metrics | ({"classes": class_names, "confusion_matrix": rows} if rows else {}))
    text = "\n".join(f"{name:<19} {_format_value(value)}" for name, value in evaluation.metrics.items())
    if 0 < len(rows) <= _MAX_PRINTED_CLASS_COUNT:
        cells = [[name, *map(_format_value, row)] for name, row in zip(class_names, rows, strict=True)]
        text += "\n\n" + format_table([["true \\ predicted", *class_names], *cells])
    return text


def run(args: argparse.Namespace, context: CommandContext) -> None:
    communicator = context.communicator
    data = ModelInput(args, True, communicator)
    chunks = data.map_scores(
        lambda chunk, scores: ScoredChunk(scores, chunk.labels, chunk.sample_weights, chunk.offsets)
    )
    evaluation = evaluate_model(data.model, chunks, data.reader.name, communicator, threshold=args.threshold)
    data.finish_reading()
    print_warnings([evaluation.warning] if evaluation.warning else [], communicator)
    if communicator.rank == 0:
        print(_format_evaluation(evaluation, data.model.class_names, args.json))
