"""Free text, quantile bins and crosses."""

import json
import uuid
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from data.reading import assert_same_rows, get_column_types, get_error_message, read_rows, write_file
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import KBinsDiscretizer

from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.data.loading import load_shard
from mpisgd.data.options import ReadOptions
from mpisgd.data.readers import csv_files
from mpisgd.runtime.communicator import Communicator

RANDOM = np.random.default_rng(0)
WORDS = "the a fits great too small large love this dress would not buy again color fabric size 10".split()


def write_columns(tmp_path, **columns):
    frame = pd.DataFrame(columns)
    return write_file(tmp_path / "data.csv", frame.assign(y=np.arange(len(frame)) % 2).to_csv(index=False))


def make_sentences(count, min_length=2, max_length=12):
    return [" ".join(RANDOM.choice(WORDS, RANDOM.integers(min_length, max_length))) for _ in range(count)]


def read_frame(path, **options):
    """Return the features by name, after checking that the stored encoding reproduces them."""
    rows = read_rows(path, target="y", **options)
    assert_same_rows(read_rows(path, like=json.loads(json.dumps(rows.encoding))), rows)
    assert rows.encoding["version"] == 2
    return pd.DataFrame(rows.X, columns=rows.feature_names)


def test_text_matches_scikit_learn_up_to_the_feature_order(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "BLOCK_BYTES", 500)
    texts = [*make_sentences(40), "", "fits, fits. Fits!"]
    path = write_columns(tmp_path, title=texts[::-1], x=0.0, body=texts)
    rows = load_shard(path, target="y", text="title,body")
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), binary=True, use_idf=False, token_pattern=r"\w+")
    expected = vectorizer.fit_transform(texts)
    for name, order in (("title", -1), ("body", 1)):
        block = rows.X[::order][:, [feature.startswith(f"{name}#") for feature in rows.feature_names]]
        # A hash collision changes the products of a few rows.
        assert np.isclose((block @ block.T).toarray(), (expected @ expected.T).toarray(), atol=1e-6).mean() > 0.98
    assert rows.X.has_canonical_format
    assert (load_shard(path, like=json.loads(json.dumps(rows.encoding))).X != rows.X).nnz == 0


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("Don't STOP—now", "don\N{RIGHT SINGLE QUOTATION MARK}t\tstop, (now)"),
        ("Café ΑΘΗΝΑ", "cafe\N{COMBINING ACUTE ACCENT} αθήνα"),
        ("很好ok👍👍", "很 好 ok 👍 👍"),
        ("a©a©a©a©a©", "a © a ©  a © a © a ©"),
        ("N/A", "..."),
    ],
)
def test_equivalent_texts_have_equal_features(tmp_path, text, equivalent):
    X = read_rows(write_columns(tmp_path, t=[text, equivalent, "other"]), target="y", text="t", header=True).X
    np.testing.assert_array_equal(X[0], X[1])
    assert X[0].any() == (text != "N/A")
    assert X[0] @ X[2] == 0


def test_term_hash_is_stable(tmp_path):
    rows = load_shard(write_columns(tmp_path, t=["Très bien", "好"]), target="y", text="t", header=True)
    assert rows.X.indices.tolist() == [9341, 10651, 15950, 3515]


@pytest.mark.parametrize(
    ("cells", "column_type"),
    [
        (make_sentences(300), "prose"),
        ([text.upper() for text in make_sentences(300, 5, 20)], "prose"),
        (make_sentences(300, 2, 5), "prose"),
        (["".join(map(chr, RANDOM.integers(0x4E00, 0x4F00, 12))) for _ in range(50)], "prose"),
        ([""] * 1500 + make_sentences(300), "prose"),
        (make_sentences(20) * 15, "text"),
        (make_sentences(1000, 3, 5) + ["fits great"] * 3000, "text"),
        ([str(uuid.UUID(int=n * 7**40)) for n in range(300)], "unused"),
        ([f"https://example.com/shop/item/{n}?from=mail" for n in range(300)], "unused"),
        ([f"order {n} {n + 7}" for n in range(300)], "unused"),
        ([text.title().replace("10", "Mr.") for text in make_sentences(300, 4, 6)], "unused"),
    ],
)
def test_prose_is_recognized_and_identifiers_are_not(tmp_path, cells, column_type):
    for ordered in (cells, cells[::-1]):
        rows = read_rows(write_columns(tmp_path, x=0.5, t=ordered), target="y", hash_bits=6)
        assert get_column_types(rows)["t"] == column_type


def test_bins_match_scikit_learn(tmp_path):
    values = 1.79e12 + RANDOM.lognormal(size=1003)
    frame = read_frame(write_columns(tmp_path, x=[*values, np.nan]), bin="x", bins=5)
    discretizer = KBinsDiscretizer(5, encode="onehot-dense", quantile_method="inverted_cdf").fit(values[:, None])
    is_edge = np.isin(values, discretizer.bin_edges_[0])  # scikit-learn's bins are closed on the other side
    np.testing.assert_array_equal(frame.values[:-1, :5][~is_edge], discretizer.transform(values[~is_edge, None]))
    assert frame["x="].tolist() == [0] * 1003 + [1]


def test_bins_of_repeated_values(tmp_path):
    path = write_columns(tmp_path, x=[0] * 90 + [*range(1, 11)], z=[1, 2.5] * 50, c=7)
    frame = read_frame(path, bin="x,z,c", bins=4)
    assert frame.sum().to_dict() == {
        "x=(-inf, 0]": 90,
        "x=(0, inf]": 10,
        "z=(-inf, 1]": 50,
        "z=(1, inf]": 50,
        "c=(-inf, inf]": 100,
    }
    like = read_rows(path, target="y", bin="x", drop="z,c", bins=4)
    assert read_rows(write_columns(tmp_path, x=[-5, 1e99, np.nan]), like=like).X.tolist() == [[1, 0], [0, 1], [0, 0]]


def test_crosses_are_the_products_that_their_names_state(tmp_path):
    columns = {
        "site": RANDOM.choice(["a", "b", "c"], 200),
        "device": RANDOM.choice(["phone", "tv", ""], 200),
        "age": np.where(np.arange(200) % 9, RANDOM.normal(40, 12, 200), np.nan),
        "depth": RANDOM.normal(-3, 0.1, 200),
        "hour": RANDOM.integers(0, 24, 200),
    }
    crosses = ["site:device,device:site", ("site", "age"), "age:depth,hour:site:depth"]
    frame = read_frame(write_columns(tmp_path, **columns), cross=crosses, bin="hour", bins=2)
    names = [name for name in frame if " * " in name]
    assert len(names) == 9 + 3 + 1 + 6
    for name in names:
        factors = [frame[part] if part in frame else frame.eval(part) for part in name.split(" * ")]
        np.testing.assert_allclose(frame[name], np.prod(factors, axis=0), atol=1e-4)
    assert frame[[name for name in names if name.startswith("site") and "age" in name]].sum(axis=1).std() == (
        pytest.approx(1, abs=0.05)
    )


def test_cross_with_an_unseen_level_is_zero(tmp_path):
    train = read_rows(write_columns(tmp_path, a=["p", "q"], b=["r", "s"]), target="y", cross="a:b", header=True)
    rows = read_rows(write_columns(tmp_path, a=["q", "new"], b=["r", "s"]), like=train)
    assert rows.X.tolist() == [[0, 1, 1, 0, 0, 0, 1, 0], [0, 0, 0, 1, 0, 0, 0, 0]]


def test_large_cross_is_hashed(tmp_path):
    codes = np.tile(RANDOM.integers(0, 3000, (7, 3000)), 2)
    path = write_columns(tmp_path, **dict(zip("abcdefg", codes, strict=True)))
    rows = load_shard(path, target="y", categorical="0-6", cross="a:b:c:d:e:f:g", hash_bits=16)
    buckets = rows.X[:, -(2**16) :].indices.reshape(2, 3000)
    np.testing.assert_array_equal(buckets[0], buckets[1])
    assert len(set(buckets[0])) > 2900  # 2,932 are expected at random
    assert rows.feature_names[-1] == "a:b:c:d:e:f:g#65535"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cross": "x"}, "--cross takes two or more columns joined by ':', got 'x'"),
        ({"cross": "x:nope"}, "has no column 'nope' for --cross"),
        ({"cross": "x:y"}, "cannot be in both --target and --cross"),
        ({"cross": "x:t", "drop": "t"}, "cannot be in both --cross and --drop"),
        ({"cross": "x:d"}, "but 'd' is a date"),
        ({"cross": "x:t"}, "but 't' is excluded: nearly every row differs"),
        ({"bin": "t"}, "line 2: column 't' holds numbers, but here it has 'u0'"),
        ({"bin": "x", "bins": 1}, "--bins must be from 2 to 10,000"),
        ({"text": "t", "categorical": "t"}, "cannot be in both --categorical and --text"),
    ],
)
def test_invalid_feature_options(tmp_path, options, expected):
    path = write_columns(tmp_path, x=0.5, d="2024-01-31", t=[f"u{n}" for n in range(20)])
    assert expected in get_error_message(path, target="y", **options)


@pytest.mark.parametrize("word_count", [0, 3, 200, 3000])
def test_terms_of_a_cell_of_any_length_are_distinct_and_sorted(word_count):
    words = np.random.default_rng(0).integers(500, size=word_count)
    cell = " ".join(f"w{word}" for word in words)
    frame = pd.DataFrame({"first": [cell, "", "b a b"], "second": ["a", cell, cell]})
    options = ReadOptions(text="first,second")
    x = build_shard_from_arrays(frame, None, None, Communicator(), options=options).features
    assert all((np.diff(row) > 0).all() for row in np.split(x.indices, x.indptr[1:-1]))
    term_count = len({*words.tolist(), *pairwise(words.tolist())})
    assert 0.85 * term_count <= x.indptr[2] - x.indptr[1] <= term_count  # some collide
