"""Files as people save them read like the clean one, or say what is wrong."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from neuralode.data import DataError, csv_file, read_csv

CLEAN = "id,dose,time,conc\n1,4.5,0,0.75\n1,4.5,0.5,\n1,4.5,2,1250.5\n2,3,0.25,-1.5\n2,3,1,8\n"
HEADER, *ROWS = CLEAN.splitlines()
BODY = "\n".join(ROWS) + "\n"
SEMICOLONS = CLEAN.replace(",", ";")
ROLES = {"time": "time", "observe": "conc", "id": "id", "covariates": "dose"}


@pytest.fixture
def read(tmp_path):
    def read(text, **keywords):
        path = tmp_path / "trial.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_csv(path, **keywords)

    return read


def each_line(change):
    return "\n".join(map(change, CLEAN.splitlines()))


VARIANTS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands dots": SEMICOLONS.replace(".", ",").replace("1250", "1.250"),
    "thousands commas": CLEAN.replace("1250.5", '"1,250.5"'),
    "thousands spaces": CLEAN.replace("1250", "1\N{NO-BREAK SPACE}250"),
    "quoted decimal commas": each_line(lambda s: '"' + s.replace(",", '","') + '"').replace(
        ".", ","
    ),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": each_line(lambda s: "".join(f"{cell or 'NA':>9}" for cell in s.split(","))),
    "numpy": "# " + CLEAN.replace(",\n", ",nan\n").replace(",", " "),
    "r table": '"id" "dose" "time" "conc"\n'
    + "\n".join(f'"{i}" {row}' for i, row in enumerate(ROWS))
    .replace(",\n", ",NA\n")
    .replace(",", " "),
    "markdown": each_line(lambda s: f"| {s.replace(',', ' | ')} |").replace(
        "\n", "\n|---|---|---|---|\n", 1
    ),
    "title naming the columns": 'conc against time by id and dose\n"Lab 5\nrate,100\n\n' + CLEAN,
    "comment naming the columns": "# id,dose,time,conc\n" + CLEAN,
    "long preamble": "key,1\n" * 500 + CLEAN,
    "comments between": CLEAN.replace("\n2,", '\n# next, "with", a, b, c, "\n2,', 1),
    "commented-out row": CLEAN + "#2,3,5,9\n",
    "units row": f"{HEADER}\n,mg/m2,h,1/mL\n{BODY}",
    "units in header": f"ID,Dose [mg],TIME (h), Conc (mg/L)\n{BODY}",
    "units after commas": "id;dose, mg;time, h;conc, mg/L\n" + BODY.replace(",", ";"),
    "statistics below": CLEAN + "Mean,3.9,,314\nSD,0.8,,624\n(5 rows)\nEND\n",
    "row of NA": CLEAN.replace("\n2,", "\nNA,NA,NA,NA\n2,", 1),
    "totals and source": CLEAN + "Total,19.5,,1257.75\n\nSource: our own lab\n",
    "totals with a summed time": CLEAN + "Total,19.5,3.75,1257.75\n",
    "unsorted": "\n".join([HEADER, *ROWS[::-1]]),
    "trailing separators": f"{HEADER}\n" + BODY.replace("\n", ",,\n") + ",,,\n",
    "short row": CLEAN.replace(",\n", "\n"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "fortran exponent": CLEAN.replace("1250.5", "1.2505D+03"),
    "ids with a point": CLEAN.replace("\n1,", "\n1.0,", 1),
    "dose written once": CLEAN.replace("1,4.5,0", "1,,0"),
    "spreadsheet gap first": "conc,time,dose,id\n"
    + "\n".join(",".join(row.split(",")[::-1]) for row in ROWS).replace("\n,", "\n#N/A,"),
    "note over two lines": f"{HEADER},note\n" + BODY.replace("0.75", '0.75,"a,\nb"'),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_read_like_the_clean_file(read, name):
    data = read(VARIANTS[name], **ROLES)
    assert data.ids == (1, 2)
    assert data.names == ("conc",)
    assert data.ts.tolist() == [[0, 0.5, 2], [0.25, 1, 1]]
    assert data.ys[..., 0].tolist() == [[0.75, 0, 1250.5], [-1.5, 8, 0]]
    assert data.mask[..., 0].tolist() == [[True, False, True], [True, True, False]]
    assert data.covariates.tolist() == [[4.5], [3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace(",8", ",>9"), r"trial.csv, row 8, column 'conc': '>9'"),
        (CLEAN.replace(",8", ",inf"), "row 6, column 'conc': 'inf' is not finite"),
        (CLEAN.replace(",8", ",1e999"), "not finite"),
        (CLEAN.replace(",8", ",1_0"), "'1_0' is not a number"),
        (CLEAN.replace(",8", ",#DIV/0!"), "'#DIV/0!' is not a number"),
        (CLEAN.replace("3,1,", "3,,"), "row 6, column 'time': the empty cell gives no time"),
        (CLEAN.replace("4.5,0,", "4.5,start,"), "row 2, column 'time': 'start'"),
        (CLEAN.replace("2,3,1", ",3,1"), "row 6, column 'id'.*names no series"),
        (CLEAN.replace("2,3,1", "2,5,1"), "row 6, column 'dose'.*inputs="),
        (CLEAN.replace("2,3,", "2,,"), "'dose' has no values in series 2"),
        ("Title\n" + CLEAN.replace("0.75", "0,75"), "row 3 has 5 cells but the header has 4"),
        ("Title\n" + CLEAN.replace(",8", ',"8'), "row 7: a quote is never closed"),
        (CLEAN.replace(",", " "), "row 3 has fewer cells"),
        (SEMICOLONS.replace(";8", ";8,5"), "row 6.*does not fit the decimal mark"),
        (
            "A title\n" + CLEAN.replace("conc", "concn"),
            "unknown column 'conc': did you mean 'concn'",
        ),
        (CLEAN.replace("conc", "conc,conc"), "could be columns 4"),
        ("id\tdose\ttime\t\tconc\n1\t3\t0\t\t5\n1\t3\t100\t6\n", "row 3 has a value under no"),
        (HEADER, "no rows of data"),
        (BODY, "no line of column names"),
        ("", "it is empty"),
        (CLEAN.replace("1250", "12\0"), "row 4 holds a NUL byte"),
        (CLEAN.encode("utf-16"), "encoding="),
    ],
)
def test_bad_files_name_the_cause(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text, **ROLES)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"day_first": True}, "did you mean 'dayfirst'"),
        ({"time_unit": "hour"}, "did you mean 'hours'"),
        ({"interval": 1}, "not both"),
        ({"time": None, "interval": -1}, "interval should be greater than 0"),
        ({"observe": "TIME"}, "are both column 'time'"),
        ({"origin": "2024-01-01"}, "not a calendar date"),
        ({"encoding": "utf-9"}, "unknown encoding"),
    ],
)
def test_bad_options_name_the_cause(read, keywords, message):
    with pytest.raises(DataError, match=message):
        read(CLEAN, **ROLES | keywords)


def test_missing_and_oversized_files(read, tmp_path, monkeypatch):
    read(CLEAN, **ROLES)
    with pytest.raises(DataError, match=r"no file .*trail.csv.*did you mean 'trial.csv'"):
        read_csv(tmp_path / "trail.csv")
    monkeypatch.setattr(csv_file, "MAX_FILE_BYTES", 10)
    with pytest.raises(DataError, match="over the limit"):
        read(CLEAN, **ROLES)


def test_columns_are_chosen_when_not_named(read):
    data = read("Pelts;by;Hewitt\nYear;Lynx;Hare\n1901;6,1;47\n1900;4;30\n")
    assert data.names == ("Lynx", "Hare")
    assert data.ys.tolist() == [[[4, 30], [6.1, 47]]]
    assert read("Water level\n1.125\n2.250\n", interval=1).names == ("Water level",)


def test_names_that_differ_only_in_case_stay_apart(read):
    data = read("T,t\n300,0\n310,1\n", time="t", observe="T")
    assert (data.ts.tolist(), data.ys.ravel().tolist()) == ([[0, 1]], [300, 310])


def test_ids_keep_their_spelling_and_sort_naturally(read):
    assert read("id,t,y\n#10,0,1\n#2,0,1\n#2,1,1\n", id="id").ids == ("#2", "#10")
    assert read("id,t,y\n1.10,0,1\n1.1,0,1\nNA,0,1\n", id="id").ids == ("1.1", "1.10", "NA")
    assert read("a,b,t,y\nx,2,0,1\nx,1,0,1\n", id=["a", "b"]).ids == (("x", 1), ("x", 2))


def test_a_forgotten_id_is_pointed_out(read):
    with pytest.warns(UserWarning, match="id="):
        read("t,y\n0,1\n1,2\n0,3\n1,4\n")


@pytest.mark.parametrize("text", ["t;y\n0;1.234\n1;987\n", 't,y\n0,"1,234"\n1,987\n'])
def test_ambiguous_numbers_need_the_option(read, text):
    with pytest.raises(DataError, match=r"row 2.*decimal="):
        read(text)
    assert {read(text, decimal=mark).ys[0, 0, 0] for mark in ".,"} == {1.234, 1234}


def test_another_column_settles_an_ambiguous_number(read):
    assert read("t;y\n0,5;1.234\n").ys.item() == 1234
    assert read("t;y\n0.5;1.234\n").ys.item() == 1.234


def test_own_missing_markers(read):
    data = read("t,y\n0,blq\n1,-999.0\n2,5\n", missing=["BLQ", -999])
    assert data.mask.ravel().tolist() == [False, False, True]


def test_fixed_interval(read):
    text = "u,y,Ts\n1,NA,4\n\n,6,\n3,7,\nTotal,13,\n"
    for interval in (4, "ts"):
        data = read(text, interval=interval, observe="y", inputs="u")
        assert data.ts.tolist() == [[0, 4, 8]]
        assert data.ys.ravel().tolist() == [0, 6, 7]
        assert data.inputs.ravel().tolist() == [1, 2, 3]


@pytest.mark.parametrize("text", ["a,b\n1,2\n,\n3,4\n", "a\n1\n\n3\n"])
def test_an_empty_row_never_shifts_later_times_silently(read, text):
    with pytest.raises(DataError, match="row 3 is empty"):
        read(text, interval=1)
    assert read(text, interval=1, empty_rows="skip").ys[0, :, 0].tolist() == [1, 3]
    assert read(text, interval=1, empty_rows="missing").ys[0, :, 0].tolist() == [1, 0, 3]


def test_a_comment_is_not_a_lost_sample(read):
    assert read("a\n1\n# refilled\n3\n", interval=1).ys.ravel().tolist() == [1, 3]


@pytest.mark.parametrize(
    "form",
    [
        *["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%Y%m%d"],
        *["%d %b %Y", "%d-%b-%y", "%A, %B %d, %Y", "%d%b%Y", "%Y-%m-%dT%H:%M:%SZ"],
        *["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p"],
    ],
)
def test_dates(read, form):
    hour = 0.75 if "%M" in form else 0
    days = np.array([0, 2 + hour, 31])  # across 29 February
    dates = pd.Timestamp("2024-02-28") + pd.to_timedelta(days, "D")
    data = read("when;y\n" + "".join(f"{date:{form}};1\n" for date in dates), time="when")
    assert data.ts.tolist() == [days.tolist()]
    assert data.origin == dates[0]
    assert data.to_times(dates).tolist() == days.tolist()
    assert (data.to_dates(days) == dates).all()


def test_date_and_time_of_day_in_two_columns(read):
    text = "Date,Time,y\n31/01/2024,10:00:00,5\n01/02/2024,04:00:00,6\n"
    assert read(text, time=["date", "time"]).ts.tolist() == [[0, 0.75]]
    with pytest.raises(DataError, match=r"row 3.*time=\['Date', 'Time'\]"):
        read(text, time="time", observe="y")


def test_rows_of_data_are_not_taken_for_units_or_totals(read):
    assert read("a,b\nBLQ,BLQ\n1,2\n", interval=1, missing="BLQ").lengths.tolist() == [2]
    assert read("on\ntrue\nfalse\n", interval=1).ys.ravel().tolist() == [1, 0]
    assert read("id,y\nAnn,1\nMax,2\nMax,3\n", interval=1, id="id").lengths.tolist() == [1, 2]


def test_other_times(read):
    def times(*cells, **options):
        return read("date;y\n" + "".join(f"{cell};1\n" for cell in cells), **options).ts[0].tolist()

    assert times("45351", "45352.5", origin="2024-02-28") == [1, 2.5]
    assert times("2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00", time_unit="hours") == [0, 1]
    assert times("0:00:30", "25:00:00", time_unit="minutes") == [0.5, 1500]
    assert times("00:30", "02:00", date_format="%M:%S", time_unit="seconds") == [0, 90]
    assert times("27 Feb", "02 Mar", date_format="%d %b") == [0, 3]
    assert times("0130", "0202", date_format="%m%d") == [0, 3]
    assert times("202312", "202401") == [0, 31]
    assert times("2024-01-01 00:00:00 UTC", "2024-01-01 12:00:00 UTC") == [0, 0.5]
    assert times("Sept 2023", "October 2023") == [0, 30]
    assert times("01/02/2024", "01/03/2024", dayfirst=True) == [0, 29]
    assert times("01/02/2024", "01/03/2024", dayfirst=False) == [0, 1]
    for cells, message in [
        (["01/02/2024", "01/03/2024"], "01 February 2024 or 02 January 2024.*dayfirst"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "row 4"),
        (["2023-02-27", "2023-02-28", "2023-02-29"], "row 4"),
        (["2024-01-01 00:00Z", "2024-01-02 00:00"], "no time zone"),
        (["13/01/68", "13/01/69"], "either century"),
        (["10:30", "11:00"], "hours:minutes or minutes:seconds"),
        (["23:30:00", "00:30:00"], "past midnight"),
    ]:
        with pytest.raises(DataError, match=message):
            times(*cells)


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_come_back_to_the_last_bit(read, seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(20, 60)
    ids, ts = rng.integers(0, 5, rows), rng.normal(size=rows)
    ys = rng.normal(size=(rows, 2)) * 10.0 ** rng.integers(-20, 20, (rows, 2))
    ys[rng.random(ys.shape) < 0.2] = np.nan
    separator, decimal = [(",", "."), (";", ","), ("\t", ","), ("|", ".")][seed % 4]
    frame = pd.DataFrame({"ID": ids, "Time": ts, "a": ys[:, 0], "b": ys[:, 1]})
    text = frame[rng.permutation(frame.columns)].to_csv(sep=separator, decimal=decimal)
    data = read(text, time="time", id="id", observe=["a", "b"])
    assert data.ids == tuple(sorted(set(ids)))
    for i, label in enumerate(data.ids):
        mine = sorted(np.flatnonzero(ids == label), key=ts.__getitem__)
        np.testing.assert_array_equal(data.ts[i, : len(mine)], ts[mine])
        np.testing.assert_array_equal(data.ys[i, : len(mine)], np.nan_to_num(ys[mine]))
        assert data.mask[i].sum() == np.isfinite(ys[mine]).sum()


def test_reading_does_not_import_jax():
    check = "import sys, neuralode.data; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
