"""A linear model's coefficients by name, in the input's units."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpisgd.data.encoding.schema import get_column_rescaling
from mpisgd.data.options import ReadOptions
from mpisgd.data.shard import Encoding
from mpisgd.errors import InputError, format_option
from mpisgd.model import Model
from mpisgd.runtime.communicator import Communicator
lazy from mpisgd.data.encoding.bucket_terms import BucketTerms
lazy from mpisgd.data.encoding.cell_parser import CellParser
lazy from mpisgd.data.encoding.transform import get_feature_names, merge_stored_options
lazy from mpisgd.data.loading import open_chunk_reader

MAX_SEARCHED_ROW_COUNT = 200_000  # for the terms of hashed features


class CoefficientTable(NamedTuple):
    """One entry per coefficient, by descending importance."""

    features: list[str]
    outputs: np.ndarray  # the class index, if there are more than two classes
    coefficients: np.ndarray
    importances: np.ndarray  # |coefficient| * the scale of its feature in training
    standard_errors: np.ndarray | None  # NaN where a coefficient has none
    intercepts: np.ndarray  # (outputs,)
    intercept_errors: np.ndarray | None


def rank_coefficients(model: Model, top_count: int | None = None) -> CoefficientTable:
    """Return the `top_count` most important coefficients. A matrix's features are named by their index in the input."""
    importances = abs(model.stored_layers[0][0]) * model.feature_scale
    order = np.argsort(-importances, axis=None, kind="stable")[:top_count]
    outputs, indices = np.divmod(order, importances.shape[1])
    if "columns" in model.encoding:
        features = list(map(get_feature_names(model.encoding).__getitem__, indices.tolist()))
    else:
        features = list(map(str, (indices + model.encoding.get("index_base", 0)).tolist()))
    rescaling, errors = get_column_rescaling(model.encoding), model.standard_errors
    coefficients, intercepts = rescaling.invert().transform_layer(model.coef, model.intercept)
    return CoefficientTable(
        features,
        outputs,
        coefficients[outputs, indices],
        importances.ravel()[order],
        None if errors is None else errors[outputs, indices] / rescaling.get_parameters(indices)[1],
        intercepts,
        model.unshifted_intercept_errors if rescaling else model.intercept_standard_errors,
    )


def find_hashed_features(encoding: Encoding, features: list[str]) -> dict[str, list[int]]:
    """Return the buckets among the named `features`, for each prose or hashed column."""
    buckets: dict[str, list[int]] = {entry["name"]: [] for entry in encoding.get("columns", ()) if "buckets" in entry}
    for column, _, bucket in (feature.rpartition("#") for feature in features if buckets):
        if column in buckets and bucket.isdecimal():
            buckets[column].append(int(bucket))
    return buckets


def find_terms(encoding: Encoding, features: list[str], paths: list[str], options: ReadOptions) -> list[list[str]]:
    """Return the words or levels that each of the hashed `features` has in the first rows of the table `paths`."""
    if not (buckets := find_hashed_features(encoding, features)):
        raise InputError(f"{format_option('data')} does not apply: the model has no free text and no hashed column")
    entries, cell_parser = encoding["columns"], CellParser(merge_stored_options(options, encoding))
    columns = {e["name"]: BucketTerms(e, buckets[e["name"]], cell_parser) for e in entries if e["name"] in buckets}
    needs_target = not encoding["named"]  # the columns' names are then their positions, which count it
    reader = open_chunk_reader(paths, replace(options, keep=tuple(columns)), Communicator(), encoding, needs_target)
    row_count = 0
    for chunk in reader:
        for column, cells in zip(columns.values(), chunk.kept, strict=True):
            column.accumulate(cells[: MAX_SEARCHED_ROW_COUNT - row_count])
        if (row_count := row_count + chunk.features.shape[0]) >= MAX_SEARCHED_ROW_COUNT:
            break
    terms = {f"{name}#{key}": texts for name, column in columns.items() for key, texts in column.list_terms().items()}
    return [terms.get(feature, []) for feature in features]
