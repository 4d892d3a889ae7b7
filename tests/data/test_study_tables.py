"""Tables of real studies: doses, flags, limits, long form, and what once was misread."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

from neuralode.data import DataError, from_frame, read_csv

NAN = np.nan
STUDY = {"id": "ID", "observe": "DV", "doses": "AMT"}


@pytest.fixture
def read(tmp_path):
    def read(text, **keywords):
        (tmp_path / "study.csv").write_text(text.replace(" | ", "\n"), encoding="utf-8")
        return read_csv(tmp_path / "study.csv", **keywords)

    return read


@pytest.mark.parametrize("flag", ["MDV", "evid"])
def test_flagged_rows_are_no_measurements(read, flag):
    text = f"ID,TIME,AMT,DV,{flag} | 1,0,50,0,1 | 1,2,.,7,0 | 1,6,25,0,1 | 1,8,0,0,0 | 2,0,9,0,1"
    data = read(text, id="ID", doses="AMT")
    assert data.names == ("DV",)
    np.testing.assert_array_equal(data.row_ys[:, 0], [NAN, 7, NAN, 0, NAN])
    assert data.doses[..., 0].tolist() == [[50, 0, 25, 0], [9, 0, 0, 0]]


def test_a_long_table_reads_like_the_wide_one(read):
    wide = read("t,dose,a,b | 0,5,1,<0.5 | 1,,2, | 1,,3, | 2,,,4", doses="dose")
    long = "t,dose,what,value | 0,5,, | 0,,b,< 0.5 | 2,,b,4 | 0,,a,1 | 1,,a,2 | 1,,a,3"
    data = read(long, doses="dose", quantity="what")
    assert data.names == wide.names
    for name in ("row_ts", "row_ys", "row_doses", "row_limits"):
        np.testing.assert_array_equal(getattr(data, name), getattr(wide, name))
    assert data.row_limits[0, 1] == 0.5
    assert not data.mask[0, 0, 1]
    assert read(long, doses="dose", quantity="what", quantities=["b", "a"]).names == ("b", "a")


def test_a_text_covariate_has_one_indicator_for_each_level(read):
    text = "id,t,y,arm | 1,0,1,none | 1,1,2, | 2,0,1,drug | 2,1,2,drug"
    data = read(text, id="id", covariates="arm")
    assert data.covariate_names == ("arm=drug", "arm=none")
    assert data.covariates.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("name", ["rownames", "row.names", "Unnamed: 0", "index"])
def test_row_names_are_no_state(read, name):
    assert read(f"{name},t,y | 3,0,1 | 7,1,2").names == ("y",)
    assert from_frame(pd.DataFrame({name: [3, 7], "t": [0, 1], "y": [1, 2]})).names == ("y",)


def test_ids_that_look_the_same_are_one_series(read):
    forms = [unicodedata.normalize(form, "Zoë B") for form in ("NFC", "NFD")]
    forms += ["Zoë\N{NO-BREAK SPACE}B", "Zoë B\N{ZERO WIDTH SPACE}"]
    text = "id,t,y" + "".join(f" | {label},{t},1" for t, label in enumerate(forms))
    assert read(text, id="id").ids == ("Zoë B",)
    cased = "id,t,y | a,0,1 | A,1,1"
    assert [len(read(cased, id="id", similar_labels=x)) for x in ("merge", "keep")] == [1, 2]


def test_clock_times_count_on_past_midnight_when_told(read):
    text = "id,t,y | a,20:00,1 | a,22:00,2 | a,02:00,3 | b,20:00,4"
    options = {"id": "id", "date_format": "%H:%M", "time_unit": "hours"}
    assert np.diff(read(text, rollover=True, **options).ts[0]).tolist() == [2, 4]
    assert read(text, rollover=False, **options).ys[0, :, 0].tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        ("ID,TIME,DV,DVID | 1,0,5,1 | 1,0,70,2", {"id": "ID", "observe": "DV"}, "quantity='DVID'"),
        ("ID,TIME,AMT,DV | 1,0,5,0 | 1,1,,3 | 1,2,5,0", STUDY, "on a dose's row"),
        ("ID,TIME,AMT,DV,ADDL | 1,0,5,,3 | 1,1,,3,", STUDY, "further doses"),
        ("ID,TIME,AMT,DV,RATE | 1,0,5,,2 | 1,1,,3,", STUDY, "an infusion"),
        ("ID,TIME,AMT,DV,CMT | 1,0,5,,1 | 1,1,5,,2", STUDY, "each compartment"),
        ("ID,TIME,AMT,DV,EVID | 1,0,5,,1 | 1,1,5,,4", STUDY, "resets the system"),
        ("ID,TIME,AMT,DV,CENS | 1,0,5,,0 | 1,1,,3,1", STUDY, "<limit"),
        ("t,y,dose | 0,1,5 | 1,2, | 2,1,5", {"covariates": "dose"}, "name it in doses="),
        ("t,y,w | 0,1,70 kg | 1,2,", {"covariates": "w"}, "'70 kg' is not a number"),
        ("X,t,y | 1,0,1 | 2,1,2 | 3,2,2 | 4,4,1", {}, "count of the rows"),
        ("Subject,t,y | 1,0,1 | 1,1,2", {}, "'Subject' would be read as a measurement"),
        ("t,y | predose,BLQ | 1,2 | 2,1", {}, "row 2.*'predose'"),
        ("t,y | baseline,NA | 1,2 | 2,1", {}, "row 2.*'baseline'"),
        ("a,b | BLQ,n.d. | 1,2", {"interval": 1}, "row 2.*'BLQ'"),
        ("t,y | 20:00,1 | 22:00,2 | 02:00,3", {"date_format": "%H:%M"}, "row 4.*past midnight"),
        ("t,y | 08:00:00,1 | 18:00:00,2 | 09:00:00,3", {}, "row 4.*past midnight"),
        ("t,y | 2000,1 | 2200,2 | 0200,3", {}, "row 4.*after midnight"),
        ("t,y | 30 Dec,1 | 02 Jan,2", {"date_format": "%d %b"}, "new year"),
        ("id,t,y | a,1,1 | a,2,1 | a Total,3,2 | b,1,1", {"id": "id"}, "row 4.*totals"),
        ("id,t,y | a,1,1 | a,3,1 | Mean,2,1", {"id": "id"}, "row 4.*totals"),
        ("t,y | 0,1 | 1,2 | 2,4 | 4,3 | 7,10", {}, "row 6.*totals"),
        ("id,t,y | s1,0,1 | S1,1,1", {"id": "id"}, "is nearly 'S1'"),
        ("id,t,y | a,0,1 | a.,1,1", {"id": "id"}, "is nearly 'a'"),
        ("id,t,y | 7,0,1 | 007,1,1", {"id": "id"}, "is nearly '007'"),
        ("t" + ",y" * 200_000 + " | 1", {}, "200,001 columns"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_could_be_misread_names_the_cause(read, text, keywords, message):
    with pytest.raises(DataError, match=message):
        read(text, **keywords)
