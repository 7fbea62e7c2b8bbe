"""Reading training data in the encoding of a saved model."""

import numpy as np
import pandas as pd
import pytest
from data.reading import assert_same_rows, get_error_message, read_rows, write_file

import mpisgd
from mpisgd.data.encoding.updating import map_features

OPTIONS = {"target": "y", "drop": "note", "bin": "size", "bins": 3, "text": "title", "cross": "site:device,site:age"}


def make_frame(sites, devices, start_date, row_count=300):
    random = np.random.default_rng(len(sites))
    site = random.choice(sites, row_count)
    return pd.DataFrame(
        {
            "age": random.normal(40, 10, row_count).round(1),
            "site": site,
            "device": random.choice(devices, row_count),
            "day": np.datetime64(start_date) + random.integers(0, 45, row_count),
            "size": random.integers(0, 100, row_count),
            "title": random.choice(["red car", "old blue van"], row_count),
            "note": 1,
            "y": np.where(np.isin(site, ["b", "new"]), "yes", "no"),
        }
    )


FIRST = make_frame(["b", "c"], ["phone", "tv"], "2024-01-01")
SECOND = make_frame(["a", "b", "new", ""], ["phone", "desktop"], "2024-02-01")


@pytest.fixture
def first(tmp_path):
    return read_rows(write_file(tmp_path / "first.csv", FIRST.to_csv(index=False)), hash_bits=4, **OPTIONS)


@pytest.fixture
def second_path(tmp_path):
    return write_file(tmp_path / "second.csv", SECOND.iloc[:, ::-1].to_csv(index=False))


@pytest.mark.parametrize("options", [{}, OPTIONS | {"categorical": "site", "numeric": "age", "hash_bits": 4}])
def test_new_levels_are_appended(first, second_path, options):
    rows = read_rows(second_path, like=first, warm_start=True, **options)
    assert rows.encoding["columns"][1]["levels"] == ["b", "c", "", "a", "new"]
    assert {"day:month=March", "site=new * device=desktop"} <= set(rows.feature_names) - set(first.feature_names)
    assert "site: 3 new levels, besides the model's 2" in rows.notes
    assert_same_rows(read_rows(second_path, like=rows), rows)
    indices = map_features(first.encoding, rows.encoding)
    assert np.take(rows.feature_names, indices).tolist() == first.feature_names
    np.testing.assert_array_equal(rows.X[:, indices], read_rows(second_path, like=first).X)


def test_encoding_is_unchanged_without_new_levels(first, tmp_path):
    assert_same_rows(read_rows(tmp_path / "first.csv", like=first, warm_start=True), first)


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({"drop": "site"}, "'site' is a categorical feature"),
        ({"categorical": "age"}, "'age' is a numeric feature"),
        ({"categorical": "note"}, "'note' is not a feature"),
        ({"log": "age"}, "'age' is a numeric feature"),
        ({"target": "size"}, "'size' is a binned feature"),
        ({"cross": "device:age"}, "there is no device:age"),
        ({"bins": 5}, "'size' has 3 bins"),
        ({"match_case": True}, "case is ignored"),
    ],
)
def test_conflicting_option_is_an_error(first, second_path, options, fact):
    flag = "--" + next(iter(options)).replace("_", "-")
    message = get_error_message(second_path, like=first, warm_start=True, **options)
    assert f"{flag} conflicts with the encoding of the --init model, in which {fact}" in message


def test_invalid_cells_and_too_many_levels_are_errors(first, tmp_path):
    path = write_file(tmp_path / "a.csv", SECOND.assign(age="old").to_csv(index=False))
    assert "line 2: column 'age' holds numbers" in get_error_message(path, like=first, warm_start=True)
    write_file(path, SECOND.iloc[np.zeros(10_001, int)].assign(site=range(10_001)).to_csv(index=False))
    assert "'site' has over 10,000 levels" in get_error_message(path, like=first, warm_start=True)


def test_estimator_learns_new_levels(tmp_path):
    columns = ["site", "device"]
    model = mpisgd.Classifier(cross="site:device").fit(FIRST[columns], FIRST.y)
    model.save(path := tmp_path / "model.npz")
    updated = mpisgd.Classifier(init=str(path)).fit(SECOND[columns], SECOND.y)
    assert updated.score(SECOND[columns], SECOND.y) == 1
    expanded = model.model_.convert_encoding(updated.model_.encoding)
    np.testing.assert_allclose(
        expanded.decision_function(FIRST[columns]).ravel(), model.decision_function(FIRST[columns])
    )
    assert "site=c" in updated.get_feature_names_out()
