"""The columns of a Hive-partitioned data set, whose values are in directory names such as `region=north`."""

import pyarrow as pa
lazy from pyarrow import dataset  # it imports pandas

from mpisgd.data.encoding.names import normalize_name
from mpisgd.data.readers.sources import Source, list_partition_keys
from mpisgd.errors import InputError


def read_partition_columns(source: Source, stored_names: list[str], requested: frozenset[str]) -> dict[str, list[str]]:
    """Return each partition column's value for each file, as text, so that it is typed like a column of a CSV file.

    stored_names: the columns inside the files, which take precedence.
    requested: normalized names that are columns even if the user's path spells their directory out.
    """
    keys = dict.fromkeys(key for file in source.files for key in list_partition_keys(file.path))
    stored = set(map(normalize_name, stored_names))
    names = [key for key in keys if key in source.partition_keys or normalize_name(key) in requested]
    if not (names := [name for name in names if normalize_name(name) not in stored]):
        return {}
    partitioning = dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    columns: dict[str, list[str]] = {name: [] for name in names}
    for file in source.files:
        try:
            values = dataset.get_partition_keys(partitioning.parse(file.path))
        except pa.ArrowException as error:
            raise InputError(f"{file.path}: its partition directories cannot be read: {error}") from None
        for name in names:
            columns[name].append(values.get(name) or "")
    return columns
