"""Tables of ready-made series, as people make them."""

import numpy as np
import pandas as pd
import pytest

from prestomap import pipeline
from prestomap.models.series import CHANNELS
from prestomap.pipeline.benchmarks.evaluation import at_hand
from prestomap.pipeline.labels.of_map import labels_of_map
from prestomap.pipeline.labels.region import grid_of

MONTHS = pd.date_range("2021-04", periods=6, freq="MS")
# A sample's red is its number in hundredths, plus the month's in thousandths.
LONG = pd.DataFrame(
    [
        {
            "sample_id": f"s{sample}",
            "lon": 10.001 + sample / 100,
            "lat": 50.001,
            "crop": "ab"[sample % 2],
            "timestamp": month,
            "B04": round((sample + 1) / 100 + month.month / 1000, 3),
            "VV": -10.5 - sample,
            "elevation": 100 + sample,
        }
        for sample in range(4)
        for month in MONTHS
    ]
)
ATTRIBUTES = ["sample_id", "lon", "lat", "crop", "elevation"]


def wide(name):
    table = LONG.pivot(index=ATTRIBUTES, columns="timestamp", values=["B04", "VV"])
    return table.set_axis([name(band, month) for band, month in table.columns], axis="columns").reset_index()


WIDE = wide(lambda band, month: f"{band}_{month:%Y-%m}")
STEPS = wide(lambda band, month: f"{band}_{month.month - 4}").assign(start_date="2021-04-01", end_date="2021-09-30")


def read(table, path, months=3, start="2023-05", **keys):
    if isinstance(table, str):
        path.write_text(table, encoding="utf-8")
    elif table is not None:
        table.to_parquet(path) if path.suffix == ".parquet" else table.to_csv(path, index=False)
    job = pipeline.Job(
        region={"bbox": [3, 48, 3.01, 48.01]},
        period={"start": start, "months": months},
        maps={"crop": {"task": "classification", "series": str(path), "column": "crop"} | keys},
        output="out",
    )
    labels = labels_of_map("crop", job, grid_of(job), None)
    return labels, labels.ready_made.at(labels.pixels).series


AS_PEOPLE_SAVE_THEM = {
    "long.parquet": LONG,
    "long.csv": LONG,
    "shuffled.csv": LONG.sample(frac=1, random_state=0),
    "repeated.csv": pd.concat([LONG, LONG[:7]]),
    "no ids.csv": LONG.drop(columns="sample_id"),
    "other names.csv": LONG.rename(columns={"timestamp": "Date", "B04": "b4", "VV": "vv"}).assign(B09=0.1, NDVI=0.3),
    "mid-month.csv": LONG.assign(timestamp=LONG.timestamp.dt.strftime("15/%m/%Y")),
    "european.csv": "My series\n\n" + LONG.to_csv(index=False, sep=";", decimal=","),
    "wide.parquet": WIDE,
    "wide.csv": WIDE,
    "steps.csv": STEPS,
    "steps from 1.csv": STEPS.rename(
        columns=lambda name: name[:-1] + str(int(name[-1]) + 1) if name[-1].isdigit() else name
    ),
}


@pytest.mark.parametrize("name", AS_PEOPLE_SAVE_THEM)
def test_every_layout_gives_the_periods_months_of_each_sample(tmp_path, name):
    labels, series = read(AS_PEOPLE_SAVE_THEM[name], tmp_path / name)
    assert (list(labels.pixels["value"]), set(labels.pixels["start"])) == (list("abab"), {"2021-05"})
    np.testing.assert_allclose(
        series.channels(("B04",))[..., 0], np.add.outer([0.01, 0.02, 0.03, 0.04], [0.005, 0.006, 0.007]), rtol=1e-6
    )
    np.testing.assert_array_equal(series.channels(("VV", "elevation"))[:, 0], [[-10.5 - n, 100 + n] for n in range(4)])
    assert np.isnan(series.channels(("B02", "VH", "slope"))).all()
    np.testing.assert_allclose(series.latlon, [[50.001, 10.001 + sample / 100] for sample in range(4)], atol=1e-4)


TWO_YEARS = pd.concat([LONG, LONG.assign(timestamp=LONG.timestamp + pd.DateOffset(years=1), B04=LONG.B04 + 0.1)])
BAD = {
    "`B13` is no known band": LONG.assign(B13=0.1),
    "no column of a satellite's band": LONG.rename(columns={"B04": "red", "VV": "radar"}),
    "`B04` and `B4` are the same band": LONG.assign(B4=0.1),
    "line 2: `B04` is 140.*impossible in reflectance": LONG.assign(B04=(LONG.B04 * 10_000).round()),
    "line 5: `B04` is -9999": LONG.assign(B04=LONG.B04.mask(LONG.index == 3, -9999)),
    "`VV` is about 0.06.*Give it in dB": LONG.assign(VV=0.06),
    "`temperature_2m` is 21.*impossible in K": LONG.assign(temperature_2m=21),
    "`total_precipitation` is 2.5.*impossible in m/day": LONG.assign(total_precipitation=2.5),
    "`S2-L2A-B04` is 0.014.*whole numbers": LONG.rename(columns={"B04": "S2-L2A-B04"}),
    "line 4: `B04` is 'cloud'": LONG.assign(B04=LONG.B04.astype(object).mask(LONG.index == 2, "cloud")),
    "line 26 is a second row of its sample for 2021-04": pd.concat([LONG, LONG[:1].assign(B04=0.5)]),
    "line 3: `crop` is 'b'": LONG.assign(crop=LONG.crop.mask(LONG.index == 1, "b")),
    "too few months: line 2 runs from 2021-04 to 2021-05, which is only 1 of the 3": LONG[LONG.timestamp < "2021-06"],
    "they fit if lon and lat are swapped": LONG.assign(lon=48.005, lat=3.001 + (LONG.lon - 10) / 10),
    "does not say which month": LONG.drop(columns="timestamp"),
    "line 2: `timestamp` names no month": LONG.assign(timestamp=2021),
    "numbers its steps, and does not say which months": STEPS.drop(columns="start_date"),
    "has 6 steps, and line 2 runs from 2021-04-01 to 2021-05-31": STEPS.assign(end_date="2021-05-31"),
    "line 2 has the period's months from 2021-05 and from 2022-05": TWO_YEARS,
}


@pytest.mark.parametrize("message", BAD)
def test_a_table_that_cannot_be_trusted_is_refused_by_its_row_or_column(tmp_path, message):
    with pytest.raises(pipeline.JobError, match=message):
        read(BAD[message], tmp_path / "series.csv")


@pytest.mark.parametrize("keys", [{"date_column": "year"}, {"label_period": {"start": "2022-01"}}])
def test_of_two_years_the_labels_own_is_taken(tmp_path, keys):
    labels, series = read(TWO_YEARS.assign(year=2022), tmp_path / "series.csv", **keys)
    assert set(labels.pixels["start"]) == {"2022-05"}
    assert series.channels(("B04",))[0, 0, 0] == pytest.approx(0.115)


def test_wide_rows_of_different_years_each_keep_their_own(tmp_path):
    later = WIDE[2:].rename(columns=lambda name: name.replace("2021", "2022"))
    labels, _ = read(pd.concat([WIDE[:2], later]), tmp_path / "series.csv")
    assert list(labels.pixels["start"]) == ["2021-05", "2021-05", "2022-05", "2022-05"]


def test_a_few_short_samples_are_left_out_and_named(tmp_path, caplog):
    labels, _ = read(LONG[(LONG.sample_id != "s3") | (LONG.timestamp < "2021-06")], tmp_path / "series.csv")
    assert len(labels.pixels) == 3
    assert "1 samples have too few months" in caplog.text


@pytest.mark.parametrize(
    ("file", "column", "start", "benchmark"),
    [
        ("corsica_2022_long.geoparquet", "ewoc_code", "2023-11", at_hand.corsica_series),
        ("east_africa_2017_wide.parquet", "label_full", "2023-12", at_hand.east_africa_series),
    ],
)
def test_worldcereals_tables_give_the_series_of_the_benchmarks(data, file, column, start, benchmark):
    labels, series = read(None, data / "worldcereal" / file, 12, start, column=column)
    expected = benchmark()
    # Two samples may share a pixel, so each is looked up by its numbers.
    known = {
        values.tobytes(): str(label) for values, label in zip(expected.series.values, expected.labels, strict=True)
    }
    assert len(series) > 450
    assert [known[values.tobytes()] for values in series.values] == list(labels.pixels["value"])


def test_worldcereals_numbers_are_unpacked_as_its_documents_say(data):
    """Its first row has B04 988, VV 3577, 30353 for the temperature and 102 for the rain of December."""
    table = pd.read_parquet(data / "worldcereal/east_africa_2017_wide.parquet")
    series, samples = pipeline.series_from_table(table[:1])
    december = dict(zip(CHANNELS, series.values[0, 0], strict=True))
    expected = {"B04": 0.0988, "VV": -11.9296, "temperature_2m": 303.53, "total_precipitation": 0.00102 / 31}
    assert {name: december[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert (series.months[0, 0], samples["label_full"][0]) == (11, "unspecified_sorghum")
