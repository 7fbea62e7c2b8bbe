"""A file as people save it gives the clean file's rows, or a message that names the cause and the option."""

import bz2
import csv
import gzip
import io
import lzma
import re
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from data.reading import assert_same_rows, get_column_types, get_error_message, make_shop_frame, read_rows, write_file

FRAME = make_shop_frame()
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)


def format_csv(sep=",", **columns):
    return FRAME.assign(**columns).to_csv(index=False, sep=sep)


def format_income(format_number):
    return FRAME.income.map(format_number, na_action="ignore")


def swap_separators(text):
    return text.translate(str.maketrans(".,", ",."))


def format_dates(pattern):
    return format_csv(joined=pd.to_datetime(FRAME.joined).dt.strftime(pattern))


def make_zip(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return buffer.getvalue()


VARIANTS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "no final line end": CLEAN.rstrip(),
    "semicolons": format_csv(";"),
    "tabs": format_csv("\t"),
    "bars": format_csv("|"),
    "spaces": FRAME.to_csv(index=False, sep=" ", na_rep="NA").replace(" C", "    C").replace("\n", " \n  "),
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "padded": CLEAN.replace(",", " , "),
    "padded and quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "empty rows": CLEAN.replace("\n", "\n\n", 9).replace("\n", "\n \t\n", 4) + ",,,,,\n,,\n\n",
    "separator at the end": CLEAN.replace("\n", ",\n"),
    "separator at the end of rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "separator at the end of the header": HEADER + ",\n" + BODY,
    "title": "Customers, spring\n\n" + CLEAN,
    "padded title": "Customers,,,,,\n,,,,,\nExported,2024-05-01,,,,\n" + CLEAN,
    "group names": "Person,,,Shop,,\n" + CLEAN,
    "separator line": "sep=;\n" + format_csv(";"),
    "comments": "# Customers\n# age, name, income, bought, city, day\n#\n" + CLEAN,
    "units": f"{HEADER}\nyears,,EUR,,,day\n{BODY}",
    "dashes as units": f"{HEADER}\n-,,-,,,\n{BODY}",
    "units with one word": f"{HEADER}\n-,,$,,,-\n{BODY}",
    "repeated header": CLEAN.replace("\n7", f"\n{HEADER}\n7") + f"\ufeff{HEADER.upper()}\r\n",
    "numpy's header": "# " + CLEAN,
    "decimal commas": format_csv(";", income=format_income(lambda x: swap_separators(str(x)))),
    "quoted decimal commas": format_csv(income=format_income(lambda x: swap_separators(str(x)))),
    "thousands commas": format_csv(income=format_income("{:,}".format)),
    "thousands points": format_csv(";", income=format_income(lambda x: swap_separators(f"{x:,}"))),
    "thousands spaces": format_csv(income=format_income(lambda x: f"{x:,}".replace(",", "\xa0"))),
    "currency": format_csv(income=format_income(lambda x: f"${x:,.2f}" if x >= 0 else f"(${-x:,.2f})")),
    "minus signs": format_csv(income=format_income(lambda x: str(x).replace("-", "\N{MINUS SIGN}"))),
    "trailing minus": format_csv(income=format_income(lambda x: f"{abs(x)}{'-' * (x < 0)}")),
    "percent": format_csv(age=FRAME.age.map("{}00%".format)),
    "integers with a point": format_csv(age=FRAME.age.astype(float)),
    "dates day first": format_dates("%d/%m/%Y"),
    "dates month first": format_dates("%m/%d/%y"),
    "dates with points": format_dates("%d.%m.%Y"),
    "dates with names": format_dates("%B %d, %Y"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zip": make_zip("shop/data.csv", "__MACOSX/shop/._data.csv"),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "two gzip members": gzip.compress(CLEAN[:999].encode()) + gzip.compress(CLEAN[999:].encode()),
    "two bzip2 streams": bz2.compress(CLEAN[:999].encode()) + bz2.compress(CLEAN[999:].encode()),
    "xz": lzma.compress(CLEAN.encode()),
} | {
    f"missing as {text}": FRAME.to_csv(index=False, na_rep=text)
    for text in ("NA", "n/a", "NaN", "nan", "NULL", "None", "?", "-", ".", "#N/A", "\\N", " ")
}


@pytest.fixture
def clean(tmp_path):
    return read_rows(write_file(tmp_path / "clean.csv", CLEAN), target="bought")


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_rows_of_the_clean_file(tmp_path, clean, name):
    path = write_file(tmp_path / "data.txt", VARIANTS[name])
    for rows in (read_rows(path, target="bought"), read_rows(path, target=-3), read_rows(path, like=clean)):
        np.testing.assert_array_equal(rows.X, clean.X)
        np.testing.assert_array_equal(rows.y, clean.y)
    assert read_rows(path, target=-3).encoding["width"] == clean.encoding["width"]
    assert get_column_types(read_rows(path, target=-3)) == get_column_types(clean)


def test_levels_and_labels_match_in_any_case_and_form(tmp_path, clean):
    text = unicodedata.normalize("NFD", CLEAN.upper()).replace("NEW YORK", "NEW\xa0YORK")
    assert_same_rows(read_rows(write_file(tmp_path / "data.csv", text), like=clean), clean)
    mixed = write_file(tmp_path / "mixed.csv", "t,y\nOslo,yes\nOSLO,Yes\nCo,no\nCO,no\n")
    rows = read_rows(mixed, target="y")
    assert (rows.feature_names, rows.y.tolist()) == (["t=CO", "t=Co", "t=Oslo"], ["yes", "yes", "no", "no"])
    assert read_rows(mixed, target="y", match_case=True).X.shape == (4, 4)


def test_another_character_set_must_be_named(tmp_path, clean):
    path = write_file(tmp_path / "data.csv", CLEAN.encode("cp1252"))
    line = 2 + FRAME.city.tolist().index("São Paulo")
    assert re.search(f"line {line}: is not utf-8 text.*--charset", get_error_message(path, target="bought"))
    assert_same_rows(read_rows(path, target="bought", charset="cp1252"), clean)


@pytest.mark.parametrize(
    ("text", "flag", "options", "first"),
    [
        ('x,y\n"1,234",0\n"2,500",1\n', "--decimal", {"decimal": ","}, 1.234),
        ('x,y\n"1,234",0\n"2,500",1\n', "--decimal", {"decimal": "."}, 1234),
        ("x;y\n1.234;0\n880;1\n", "--decimal", {"thousands": "."}, 1234),
        ("x,y\n01/02/1970,0\n03/04/1970,1\n", "--dates", {"dates": "day-first"}, 31),
        ("x,y\n01/02/1970,0\n03/04/1970,1\n", "--dates", {"dates": "month-first"}, 1),
        ("0,1,2\n5,6,0\n7,8,1\n", "--no-header", {"header": True}, 5),
        ("0,1,2\n5,6,0\n7,8,1\n", "--no-header", {"header": False}, 0),
        ("oops,1.5,1\n5,6,0\n7,8,1\n9,8,1\n", "--no-header", {"skip_lines": 1}, 5),
        ("t,x,y\na,5,0\nb,7,1\nTotal,12,1\n,,\n", "--skip-footer", {"skip_footer": 0}, 5),
        ("x,y\n5,0\n7,1\n\nSource: us\n", "--skip-footer", {"skip_footer": 1}, 5),
        ("1,2\n5,6,0\n7,8,1\n9,8,1\n", "--skip-lines", {"skip_lines": 1}, 5),
    ],
)
def test_ambiguous_file_names_the_resolving_option(tmp_path, text, flag, options, first):
    path = write_file(tmp_path / "data.csv", text)
    assert re.search(rf"data.csv, line \d: .*{flag}", get_error_message(path, target=-1))
    assert read_rows(path, target=-1, **options).X[0, 0] == np.float32(first)


def test_mixed_decimal_separators_are_rejected(tmp_path):
    text = "a;b;c;y\n" + "".join(f"{n}.5;{n}.25;{n},5;{n % 2}\n" for n in range(30))
    assert "column 'c' holds '0,5', but the decimal separator is '.'" in get_error_message(
        write_file(tmp_path / "a.csv", text), target="y"
    )


@pytest.mark.parametrize("top", ["", "\ufeff", "|1x3 Cross validator\n", "# a, comment\n", "Title,,,,,\n"])
def test_without_a_header_no_row_is_lost(tmp_path, clean, top):
    rows = read_rows(write_file(tmp_path / "data.csv", top + BODY), target=3)
    np.testing.assert_array_equal(rows.X, clean.X)
    assert not rows.encoding["named"]


@pytest.mark.parametrize("charset", ["utf-16", "utf-16-be", "utf-32", "cp500", "gb18030"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
def test_any_named_character_set_is_read(tmp_path, clean, charset, compress):
    path = write_file(tmp_path / "data.csv", compress(CLEAN.encode(charset)))
    assert_same_rows(read_rows(path, target="bought", charset=charset), clean)


def test_truncated_utf_16_names_the_option(tmp_path):
    path = write_file(tmp_path / "data.csv", CLEAN.encode("utf-16")[:-1])
    assert re.search("is not utf-16 text.*--charset", get_error_message(path, target="bought", charset="utf-16"))


def test_separator_of_several_characters(tmp_path, clean):
    assert_same_rows(
        read_rows(write_file(tmp_path / "a.dat", CLEAN.replace(",", "::")), target=3, separator="::"), clean
    )


def test_one_word_in_a_first_row_of_data_is_no_unit(tmp_path):
    path = write_file(tmp_path / "a.csv", "x,y\noops,yes\n" + "1,no\n2,yes\n" * 20)
    assert "line 2: column 'x'" in get_error_message(path, target="y")


def test_repeated_header_of_a_table_of_text_is_no_class(tmp_path):
    path = write_file(tmp_path / "a.csv", ("color,y\n" + "red,no\ncolor,yes\n" * 10) * 2)
    assert read_rows(path, target="y").y.tolist() == ["no", "yes"] * 20


def test_a_first_row_of_blanks_is_no_header(tmp_path):
    rows = read_rows(write_file(tmp_path / "a.csv", "NA,red,yes\n" + "1,red,no\n2,blue,yes\n" * 5), target=2)
    assert rows.y.tolist()[:2] == ["yes", "no"]


@pytest.mark.parametrize("header", ["", "colour,shape,edible\n"])
def test_the_header_of_a_table_of_text(tmp_path, header):
    rows = read_rows(write_file(tmp_path / "a.csv", header + "red,flat,no\nblue,round,yes\n" * 10), target=-1)
    assert (rows.X.shape, rows.encoding["named"]) == ((20, 4), bool(header))


def test_names_that_are_numbers(tmp_path):
    rows = read_rows(write_file(tmp_path / "a.csv", "2019,2020,grew\n1,2,yes\n2,1,no\n"), target="grew", drop="2019")
    assert rows.X.tolist() == [[2], [1]]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_footer_is_skipped(tmp_path, clean, compress):
    path = write_file(tmp_path / "a.csv", compress(f"{CLEAN}Total,,5,,,\r\n\r\nSource: us\r\n,,,,,\r\n".encode()))
    assert_same_rows(read_rows(path, target="bought", skip_footer=3), clean)
    assert "leaves no rows" in get_error_message(path, target="bought", skip_footer=123)


def test_total_may_be_a_level(tmp_path):
    assert len(read_rows(write_file(tmp_path / "a.csv", "t,y\n" + "part,0\ntotal,1\n" * 3), target="y").y) == 6


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (make_zip("train.csv", "test.csv"), "an archive of 2 files"),
        (make_zip("[Content_Types].xml", "xl/workbook.xml"), "Save its table as CSV"),
        (make_zip("a.csv")[:-30], "damaged"),
        (CLEAN.encode("utf-16"), "give --charset utf-16"),
        ("1.5::2::0\n2.5::1::1\n", "If its separator is '::', give it as --separator"),
        (gzip.compress(f"{CLEAN}Total,,5,,,\n".encode()), "line 122: looks like a row of totals"),
        (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-30], "cannot read"),
        ("a,b,bought\n" + "x,1.5,2.5,0\n" * 5, "line 1: has 3 cells, but the table has 4 columns"),
    ],
    ids=range(8),
)
def test_unreadable_file_names_the_cause(tmp_path, content, cause):
    assert cause in get_error_message(write_file(tmp_path / "data", content), target="bought")


@pytest.mark.parametrize(
    "text",
    [
        " 1.5  20   0\n 2.5   3   1\n12.0   4   1\n",
        "1.5   20\t0\n2.5   3 \t1\n12    4 \t1\n",
        "1.5\t20\t0\n2.5\t\t3\t1\n12\t4\t1\n",
        '"a","b","y"\n"1",1.5,20,0\n"2",2.5,3,1\n"3",12,4,1\n',
    ],
    ids=["spaces", "spaces and a tab", "padding tabs", "row labels without a name"],
)
def test_layouts_of_older_collections(tmp_path, text):
    path = write_file(tmp_path / "a.data", text)
    train = read_rows(path, target=-1, drop=[0] * text.startswith('"'))
    assert (train.X.tolist(), train.y.tolist()) == ([[1.5, 20], [2.5, 3], [12, 4]], [0, 1, 1])
    assert_same_rows(read_rows(path, like=train), train)
