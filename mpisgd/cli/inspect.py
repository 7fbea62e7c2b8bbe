"""Show a model's settings, columns and coefficients.

    mpisgd inspect model.npz --top 10
    mpisgd inspect model.npz -o coefficients.csv
    mpisgd inspect model.npz --data reviews.csv

Coefficients are in the input's units. They are sorted by importance: the absolute coefficient times the scale
of its feature in training, which for a numeric column is its standard deviation.
A model stores only the hashes of free text and of a column with very many levels. With --data, the words or
levels of those features are looked up in a table, such as the training data.
"""

import argparse
import json
import math
from typing import Any

import numpy as np

from mpisgd.cli.input_options import add_input_arguments, get_read_options
from mpisgd.errors import InputError
from mpisgd.evaluation.inspection import find_hashed_features, find_terms, rank_coefficients
from mpisgd.losses import LOSSES
from mpisgd.model import Model, load_model
from mpisgd.runtime.files import atomic_write, check_outputs
from mpisgd.runtime.text_table import format_table
lazy from mpisgd.cli import prediction_format
lazy from mpisgd.data import arrow
lazy from mpisgd.data.loading import list_source_files

_DEFAULT_PRINTED_COUNT, _MAX_PRINTED_ITEMS = 20, 50
_KIND_NAMES = {"text": "categorical", "hashed": "categorical, hashed", "prose": "free text", "unused": "excluded"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.npz", help="a file from `mpisgd train`")
    add("--top", type=int, metavar="N", help="only the N most important coefficients (default: 20 as text, else all)")
    add("--json", action="store_true", help="print one JSON object")
    add("-o", "--output", metavar="TABLE.csv", help="write the intercept and the coefficients as CSV, or as .tsv")
    add("--data", action="append", metavar="TABLE", help="where to look up the words or levels of hashed features")
    add_input_arguments(parser, training=False, labelled=False)


def _describe_column(entry: dict[str, Any]) -> dict[str, Any]:
    details = {"levels": len(entry["levels"])} if "levels" in entry else {}
    details |= {"bins": len(entry["edges"]) + 1} if "edges" in entry else {}
    return {key: entry[key] for key in ("name", "kind", "buckets", "log", "why") if entry.get(key)} | details


def _summarize_model(model: Model) -> dict[str, Any]:
    settings: dict[str, Any] = {"loss": model.loss} | model.settings
    if name := LOSSES[model.loss].parameter_name:
        settings[name] = getattr(model, name)
    if model.hidden:
        settings |= {"hidden": list(model.hidden), "activation": model.activation}
    return {
        "settings": settings,
        "classes": model.class_names or None,
        "columns": list(map(_describe_column, model.encoding.get("columns", []))),
        "crosses": [cross["columns"] for cross in model.encoding.get("crosses", [])],
        "features": model.encoding["width"],
        "weights": sum(weights.size for weights, _ in model.layers),
        "nonzero_weights": sum(int(np.count_nonzero(weights)) for weights, _ in model.layers),
    }


def _list_errors(errors: np.ndarray) -> list[float | None]:
    return [None if math.isnan(error) else error for error in errors.tolist()]


def _collect_columns(model: Model, top_count: int | None, args: argparse.Namespace) -> tuple[dict, dict]:
    """Return the table of the intercepts and that of the coefficients, each as a list per column."""
    table = rank_coefficients(model, top_count)
    intercepts: dict[str, list] = {"feature": ["(intercept)"] * len(table.intercepts)}
    coefficients: dict[str, list] = {"feature": table.features}
    if args.data:
        coefficients["terms"] = find_terms(model.encoding, table.features, args.data, get_read_options(args))
    if len(table.intercepts) > 1:
        intercepts["class"] = model.class_names
        coefficients["class"] = [model.class_names[output] for output in table.outputs.tolist()]
    intercepts["coefficient"], coefficients["coefficient"] = table.intercepts.tolist(), table.coefficients.tolist()
    if table.standard_errors is not None:
        coefficients["standard_error"] = _list_errors(table.standard_errors)
    if table.intercept_errors is not None:
        intercepts["standard_error"] = _list_errors(table.intercept_errors)
    coefficients["importance"] = table.importances.tolist()
    return {name: [None] * len(table.intercepts) for name in coefficients} | intercepts, coefficients


def _format_cell(value: Any, number_format: str = ".6g") -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return format(value, number_format) if isinstance(value, float) else "" if value is None else str(value)


def _write_table(path: str, columns: dict[str, list]) -> None:
    separator = "\t" if path.lower().endswith(".tsv") else ","
    texts = ([_format_cell(value, "") for value in values] for values in columns.values())
    cells = [prediction_format.format_text(arrow.from_strings(column)) for column in texts]
    with atomic_write(path) as file:
        file.write(prediction_format.format_header(list(columns), separator))
        file.write(prediction_format.format_lines(cells, separator))


def _format_summary(summary: dict[str, Any]) -> str:
    rows = [[name, _format_cell(value)] for name, value in summary["settings"].items()]
    if classes := summary["classes"]:
        suffix = f" (positive scores favor {classes[1]})" if len(classes) == 2 else ""
        rows.append(
            ["classes", ", ".join(classes[:10]) + f" and {len(classes) - 10:,} more" * (len(classes) > 10) + suffix]
        )
    rows.append(["features", f"{summary['features']:,}"])
    rows.append(["weights", f"{summary['weights']:,}, of which {summary['nonzero_weights']:,} are non-zero"])
    sections = [format_table(rows, 2)]
    if columns := summary["columns"]:
        rows = [["column", "encoding"]]
        for column in columns[:_MAX_PRINTED_ITEMS]:
            counts = [f"{column[key]:,} {key}" for key in ("levels", "buckets", "bins") if key in column]
            kind = _KIND_NAMES.get(column["kind"], column["kind"])
            rows.append([column["name"], ", ".join([kind, *counts, *["log"] * ("log" in column)])])
        rows += [[":".join(names), "interaction"] for names in summary["crosses"]]
        omitted_count = len(columns) - _MAX_PRINTED_ITEMS
        sections.append(format_table(rows, 2) + f"\nand {omitted_count:,} more (see --json)" * (omitted_count > 0))
    return "\n\n".join(sections)


def run(args: argparse.Namespace) -> None:
    if args.top is not None and args.top < 0:
        raise InputError(f"--top must not be negative, got {args.top}")
    model = load_model(args.model)
    check_outputs(
        [args.output], [args.model, *(list_source_files(args.data, get_read_options(args)) if args.data else [])]
    )
    summary = _summarize_model(model)
    if model.hidden:
        if args.output:
            raise InputError(f"{args.model} is a neural network, which has no coefficient per feature to write")
        print(json.dumps(summary) if args.json else _format_summary(summary))
        return
    printed_count = _DEFAULT_PRINTED_COUNT if args.top is None else args.top
    intercepts, coefficients = _collect_columns(model, args.top if args.json or args.output else printed_count, args)
    if args.output:
        _write_table(args.output, {name: intercepts[name] + values for name, values in coefficients.items()})
    if args.json:
        rows = zip(*coefficients.values(), strict=True)
        records = [dict(zip(coefficients, row, strict=True)) for row in rows]
        records = [record | {"standard_error": record.get("standard_error")} for record in records]
        for key, name in {"intercept": "coefficient", "intercept_standard_error": "standard_error"}.items():
            summary[key] = intercepts.get(name) if "class" in intercepts else intercepts.get(name, [None])[0]
        print(json.dumps(summary | {"coefficients": records}))
    else:
        columns = [
            [name, *map(_format_cell, intercepts[name][:_MAX_PRINTED_ITEMS] + values[:printed_count])]
            for name, values in coefficients.items()
        ]
        table = format_table(list(map(list, zip(*columns, strict=True))), list(coefficients).index("coefficient"))
        print(_format_summary(summary), table, sep="\n\n")
        if not args.data and any(
            find_hashed_features(model.encoding, coefficients["feature"][:printed_count]).values()
        ):
            print("\nA feature with # is a hash bucket. Give --data TABLE to see its words or levels.")
