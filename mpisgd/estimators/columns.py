"""The columns of the X given to `fit`, which for a data frame may differ from the model's features."""

from typing import Any, NamedTuple

import numpy as np

from mpisgd.data.arrays import is_frame
from mpisgd.data.shard import Encoding
from mpisgd.errors import InputError
from mpisgd.estimators.meta_estimators import iterate_frames
from mpisgd.model import has_derived_features
lazy from mpisgd.data.encoding.transform import get_feature_names


class InputColumns(NamedTuple):
    column_count: int
    names: list[str] | None = None  # of a frame, if all are strings
    is_one_to_one: bool = True  # whether feature i comes from column i alone
    is_identity: bool = True  # whether it also has the same values

    def check_array(self, X: Any) -> Any:
        """Return `X`, unless it is an array of the frame's columns, which would be taken for features."""
        if not (self.is_identity or is_frame(X)) and np.shape(X)[1:] == (self.column_count,):
            raise InputError(
                "X is an array, but the estimator was fitted on a data frame whose columns it encodes. "
                "Pass a data frame with those columns. Rows that are already encoded go to `model_.predict`."
            )
        return X

    def check_selector_access(self) -> None:
        """Raise InputError if a feature selector is about to take `coef_` for one value per column."""
        if not self.is_one_to_one and any(name.startswith("sklearn.feature_selection") for name, _ in iterate_frames()):
            raise InputError(
                "coef_ has one entry per encoded feature (get_feature_names_out), not per column of the data frame, so "
                "a selector would pick wrong columns. Encode the columns first, as with a ColumnTransformer, or rank "
                "them with sklearn.inspection.permutation_importance."
            )

    def list_feature_names(self, encoding: Encoding, input_features: Any) -> list[str]:
        names = self.names if input_features is None else list(input_features)
        if names is not None and (len(names) != self.column_count or names != (self.names or names)):
            raise InputError(f"input_features must name the {self.column_count} columns of X in fit, in that order")
        if names is not None and self.is_one_to_one:
            return names
        return get_feature_names(encoding) if "columns" in encoding else [f"x{n}" for n in range(encoding["width"])]


def describe_input_columns(X: Any, encoding: Encoding) -> InputColumns:
    if not is_frame(X):
        return InputColumns(encoding["width"])
    names = list(getattr(X, "column_names", X.columns))  # an Arrow table's `columns` are arrays
    columns = InputColumns(len(names), names if all(isinstance(name, str) for name in names) else None)
    if "columns" not in encoding:
        return columns
    is_one_to_one = encoding["width"] == len(names) and get_feature_names(encoding) == list(map(str, names))
    is_identity = is_one_to_one and not has_derived_features(encoding)
    return columns._replace(is_one_to_one=is_one_to_one, is_identity=is_identity)
