"""The weather stores that users have. Each is read rightly or refused by name."""

import warnings

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from affine import Affine
from numpy.testing import assert_allclose
from zarr.storage import LocalStore

from prestomap.stac import inventory
from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.months import Month
from prestomap.stac.settings import WeatherSource
from prestomap.stac.sources import weather, weather_grid
from tests.support.scenes import HERE, NETWORK, item, month_of_weather, write_catalog, write_weather
from tests.support.servers import Reply, file_reply, serve

JUNE = Month(2020, 6)
HOURS = pd.date_range("2020-06-01", "2020-06-30 23:00", freq="h")
SUMMER = pd.date_range("2020-06-01", "2020-07-31 23:00", freq="h")
DAYS = pd.date_range("2020-06-01", periods=30)
MONTHS = pd.date_range("2020-05-01", periods=3, freq="MS")
RAIN = "total_precipitation"


def dataset(times, rain=0.002, units="m", **rain_attributes):
    """281 K and the same rain in each of 3 x 3 cells."""
    axes = {"valid_time": times, "latitude": [51, 50.5, 50], "longitude": [2.5, 3, 3.5]}
    ones = np.ones((len(times), 3, 3), "float32")
    tp = (ones * np.reshape(rain, (-1, 1, 1))).astype("float32")
    variables = {
        "t2m": (list(axes), 281 * ones, {"units": "K"}),
        "tp": (list(axes), tp, {"units": units} | rain_attributes),
    }
    return xr.Dataset(variables, axes)


def store(path, data):
    with warnings.catch_warnings(action="ignore"):
        data.to_zarr(LocalStore(path), zarr_format=2)
    return str(path)


def stated(**rain_settings):
    return {"assets": {RAIN: rain_settings}}


def rain_of(folder, data, **settings):
    return month_of_weather(zarr=store(folder / "w", data), **settings)[0][RAIN]


def added_up(rain, times, last_hour=0):
    """As ERA5-Land has it: the total since the day began, which 00:00 has for the whole of the day before."""
    days = (times - pd.Timedelta(hours=last_hour + 1)).floor("D")
    return pd.Series(rain, times).groupby(days).cumsum().to_numpy()


def storms(times, *days, depth=0.002):
    """Six hours of rain on each of some days of the year."""
    return np.where(times.strftime("%m-%d").isin(days) & (times.hour >= 11) & (times.hour < 17), depth, 0)


def showers(times):
    """Rain in one hour of five, but not in the first, which belongs to the day before."""
    rng = np.random.default_rng(0)
    rain = np.where(rng.random(len(times)) < 0.2, rng.exponential(0.0006, len(times)), 0)
    rain[0] = 0
    return rain


CLIMATES = {
    "wet": showers(HOURS),
    "two storms": storms(HOURS, "06-07", "06-19"),
    "one drizzle": storms(HOURS, "06-07", depth=0.00001),
    "no rain": np.zeros(len(HOURS)),
}


@pytest.mark.parametrize("are_totals", [False, True])
@pytest.mark.parametrize("climate", CLIMATES)
def test_running_totals_and_hourly_amounts_give_the_same_rain_in_any_climate(tmp_path, climate, are_totals):
    rain = CLIMATES[climate]
    stored = added_up(rain, HOURS) if are_totals else rain
    assert_allclose(rain_of(tmp_path, dataset(HOURS, stored)), rain.sum() / 30, rtol=0.002)


def test_running_totals_are_read_through_packing_noise_gaps_and_disorder(tmp_path):
    rain = showers(HOURS)
    noise = np.random.default_rng(1).uniform(-4e-8, 4e-8, len(HOURS))
    data = dataset(HOURS, 1000 * (added_up(rain, HOURS) + noise), "mm")
    data = data.isel(valid_time=np.flatnonzero(HOURS.hour != 9)[::-1])
    assert_allclose(rain_of(tmp_path, data), rain.sum() / 30, rtol=0.002)


def test_running_totals_of_every_sixth_hour_are_read(tmp_path):
    rain = showers(HOURS)
    data = dataset(HOURS[::6], added_up(rain, HOURS)[::6])
    assert_allclose(rain_of(tmp_path, data), rain[:-5].sum() / 29.75, rtol=1e-5)


def test_a_month_that_cannot_tell_is_read_as_the_stores_other_months_are(tmp_path):
    rain = np.where(SUMMER.month == 7, showers(SUMMER), 0)
    rain[(SUMMER >= "2020-06-09 22:00") & (SUMMER <= "2020-06-10 00:00")] = 0.001
    assert_allclose(rain_of(tmp_path, dataset(SUMMER, added_up(rain, SUMMER))), 0.003 / 30, rtol=0.002)


def test_a_store_that_cannot_tell_is_refused_until_the_job_says_which_it_is(tmp_path):
    rain = np.zeros(len(HOURS))
    rain[(HOURS >= "2020-06-09 22:00") & (HOURS <= "2020-06-10 00:00")] = [0.001, 0.002, 0.003]
    path = store(tmp_path / "w", dataset(HOURS, rain))
    with pytest.raises(SourceError, match="`m since midnight` for ERA5-Land, or `m/hour` for ERA5"):
        month_of_weather(zarr=path)
    for units, metres in (("m since midnight", 0.003), ("m/hour", 0.006)):
        assert_allclose(month_of_weather(zarr=path, **stated(units=units))[0][RAIN], metres / 30, rtol=0.002)


def test_rain_far_from_the_regions_middle_tells_too(tmp_path):
    data = dataset(HOURS, 0).reindex(longitude=np.arange(2, 4, 0.05), method="nearest")
    data.tp[:, :, 0] = added_up(CLIMATES["two storms"], HOURS)[:, None]
    assert_allclose(rain_of(tmp_path, data)[:, 0], 0.024 / 30, rtol=0.002)


def test_a_day_that_two_stores_share_counts_once(tmp_path):
    data = dataset(HOURS, added_up(np.full(len(HOURS), 0.0001), HOURS))
    parts = {
        "a": data.sel(valid_time=slice("2020-06-15 12:00")),
        "b": data.sel(valid_time=slice("2020-06-15 13:00", None)),
    }
    items = [item(name, {"data": {"href": store(tmp_path / f"{name}.zarr", part)}}) for name, part in parts.items()]
    fields, _, notes = month_of_weather(catalog=write_catalog(tmp_path / "catalog", items))
    assert_allclose(fields[RAIN], 0.0024, rtol=1e-5)
    assert "only 29.5 of 30 days" in notes[0]


def test_only_the_scenes_of_running_totals_are_described_anew(tmp_path):
    def description(name, rain):
        source = WeatherSource(zarr=store(tmp_path / name, dataset(HOURS, rain)))
        scenes = inventory.search(source, HERE, [JUNE], NETWORK).scenes
        return next(scene for scene in scenes if RAIN in scene.assets).description()

    as_released = '"variable":"tp","scale":24.0,"offset":0.0,"nodata":null,"units":null,"legend":null}},'
    as_released += '"epsg":null,"platform":"","direction":"","step_days":0.041666666666666664,"revision":"720 steps"}'
    assert description("amounts", CLIMATES["two storms"]).endswith(as_released)
    assert not description("totals", added_up(CLIMATES["two storms"], HOURS)).endswith(as_released)


@pytest.mark.parametrize("totals_month", [6, 7])
def test_a_store_of_both_kinds_is_refused(tmp_path, totals_month):
    rain = np.where(SUMMER.month == totals_month, added_up(showers(SUMMER), SUMMER), showers(SUMMER))
    source = WeatherSource(zarr=store(tmp_path / "w", dataset(SUMMER, rain)))
    listed = inventory.search(source, HERE, [JUNE, JUNE + 1], NETWORK)
    july = [scene for scene in listed.scenes if scene.month == JUNE + 1]
    with pytest.raises(SourceError, match=r"running totals.* in 2020-07"):
        weather.composite(july, JUNE + 1, [weather_grid.around(listed.axes, HERE.bounds)], NETWORK)


def with_versions(data):
    is_final = data.valid_time < np.datetime64("2020-06-11")
    return xr.concat([data.where(~is_final), data.where(is_final)], pd.Index([5, 1], name="expver"))


def with_value(data, name, value):
    data[name][3, 1, 1] = value
    return data


def on_x_and_y(data, **attributes):
    data = data.rename(latitude="y", longitude="x")
    return data.assign_coords(y=("y", data.y.values, attributes), x=("x", data.x.values, attributes))


def curvilinear(data):
    data = on_x_and_y(data)
    return data.assign_coords(lat=data.y + data.x / 10, lon=data.x + data.y / 10)


def stamped_at_the_end(data):
    bounds = np.column_stack([MONTHS - pd.DateOffset(months=1), MONTHS])
    data.valid_time.attrs["bounds"] = "time_bnds"
    return data.assign(time_bnds=(("valid_time", "ends"), bounds))


def without_leap_days(data):
    attributes = {"units": "days since 2020-06-01", "calendar": "noleap"}
    return data.assign_coords(valid_time=("valid_time", np.arange(30), attributes))


def as_daily_maximum(data):
    data.t2m.attrs |= {"standard_name": "air_temperature", "cell_methods": "time: maximum"}
    return data.rename(t2m="tasmax")


# Each holds 2 mm a day.
READABLE = {
    "final and preliminary versions": (with_versions(dataset(DAYS)), {}),
    "one member": (dataset(DAYS).expand_dims(number=[0]), {}),
    "the version as a coordinate": (dataset(DAYS).assign_coords(number=0, expver=("valid_time", ["0001"] * 30)), {}),
    "repeated and unsorted axes": (
        dataset(DAYS).isel(valid_time=[5, *range(30), 5], latitude=[1, 0, 2, 1], longitude=[2, 0, 0, 1]).transpose(),
        {},
    ),
    "degrees on x and y": (on_x_and_y(dataset(DAYS)), {}),
    "monthly means": (dataset(MONTHS), stated(units="m/day")),
    "monthly sums": (dataset(MONTHS, 60, "mm"), stated(units="mm/month")),
    "samples of hourly amounts": (dataset(HOURS[::3], 0.002 / 24), stated(units="m/hour")),
    "sums of six hours": (dataset(HOURS[::6], 0.0005), stated(units="m/6h")),
    "a rate every three hours": (dataset(HOURS[::3], 2 / 86400, "kg m**-2 s**-1"), {}),
    "daily sums at noon": (dataset(DAYS + pd.Timedelta("12h"), GRIB_stepType="accum", cell_methods="time: sum"), {}),
    "a stated fill value": (with_value(dataset(DAYS), "tp", 9.96921e36), stated(nodata=9.96921e36)),
}


@pytest.mark.parametrize("layout", READABLE)
def test_a_layout_is_read(tmp_path, layout):
    data, settings = READABLE[layout]
    fields = month_of_weather(zarr=store(tmp_path / "w", data), **settings)[0]
    assert_allclose(fields[RAIN], np.full((3, 3), 0.002), rtol=1e-5)
    assert_allclose(fields["temperature_2m"], 281, rtol=1e-6)


REFUSED = {
    "an ensemble": (dataset(DAYS).expand_dims(number=[0, 1]), "dimension `number`. Write a store with one member"),
    "forecast steps": (dataset(DAYS).expand_dims(step=[1, 2]), "Stack `time` and `step`"),
    "a pressure level": (dataset(DAYS).expand_dims(level=[850]), "dimension `level`"),
    "one place": (dataset(DAYS).isel(latitude=0, longitude=0), "or at points"),
    "a curvilinear grid": (curvilinear(dataset(DAYS)), "curvilinear"),
    "kilometres": (on_x_and_y(dataset(DAYS), units="km"), "projected"),
    "a rotated pole": (on_x_and_y(dataset(DAYS), units="degrees", standard_name="grid_latitude"), "rotated"),
    "a missing latitude": (dataset(DAYS).assign_coords(latitude=[51, np.nan, 50]), "`latitude` of `t2m` has missing"),
    "no leap days": (without_leap_days(dataset(DAYS)), "calendar"),
    "dates as numbers": (dataset(MONTHS).assign_coords(valid_time=[20200501, 20200601, 20200701]), "one of time"),
    "a monthly depth": (dataset(MONTHS), "`m/day` for means.*`m/month` for sums"),
    "a depth every six hours": (dataset(HOURS[::6]), "`m/hour` for samples.*`m/6h` for sums"),
    "one hour of each day": (dataset(DAYS + pd.Timedelta("12h"), GRIB_stepType="accum"), "`m/hour` for samples"),
    "daily means of hourly amounts": (dataset(DAYS, cell_methods="time: mean"), "`m/hour` for samples or means"),
    "daily maxima": (as_daily_maximum(dataset(DAYS)), "`tasmax` holds the maximum"),
    "means by hour of day": (dataset(MONTHS.union(MONTHS + pd.Timedelta("6h"))), "several times on the first day"),
    "months stamped at their end": (stamped_at_the_end(dataset(MONTHS, units="m/day")), "for other months"),
    "seasons": (dataset(pd.date_range("2020-03", periods=3, freq="3MS"), units="m/day"), "92 days apart"),
    "two intervals": (dataset(pd.date_range("2017", "2020-05-31").union(HOURS)), "720 times in 2020-06"),
    "totals in local time": (dataset(HOURS, added_up(showers(HOURS), HOURS, last_hour=8)), "do not start again"),
    "totals of a whole month": (dataset(HOURS, showers(HOURS).cumsum()), "do not start again"),
    "totals called a rate": (dataset(HOURS, added_up(showers(HOURS), HOURS), "m/hour"), "cannot be `m/hour`"),
    "a fill value in the rain": (with_value(dataset(DAYS, 2, "mm"), "tp", -99), "value -99.0.*nodata"),
    "a fill value in the temperature": (with_value(dataset(DAYS), "t2m", 999), "value 999.0.*nodata"),
    "units that are no text": (dataset(DAYS, units=1), "are `1`"),
}


@pytest.mark.parametrize("layout", REFUSED)
def test_a_layout_is_refused_by_name(tmp_path, layout):
    data, message = REFUSED[layout]
    with pytest.raises(SourceError, match=f"sources.weather.*{message}"):
        rain_of(tmp_path, data)


def write_agera5(folder, month, rain=6000):
    """Hundredths of a kelvin, and of a millimetre in the month."""
    folder.mkdir(exist_ok=True)
    layout = {"height": 3, "width": 3, "count": 1, "dtype": "uint16", "crs": 4326}
    for band, numbers in (("temperature-mean", 28100), ("precipitation-flux", rain)):
        transform = Affine(0.5, 0, 2.25, 0, -0.5, 51.25)
        with rasterio.open(folder / f"{month}_{band}.tif", "w", "GTiff", transform=transform, **layout) as file:
            file.write(np.broadcast_to(numbers, (3, 3)).astype("uint16"), 1)
    return f"{folder}/{{month}}_{{band}}.tif"


def test_a_local_path_may_hold_any_character(tmp_path):
    folder = tmp_path / "rain #1? {a} 100% [b]"
    for source in ({"pattern": write_agera5(folder, JUNE)}, {"zarr": store(folder / "w", dataset(DAYS))}):
        assert_allclose(month_of_weather(**source)[0][RAIN], 0.002, rtol=1e-5)


def test_rain_at_agera5s_limit_is_flagged(tmp_path):
    assert month_of_weather(pattern=write_agera5(tmp_path, JUNE, [6000, 65533, 65535]))[2] == []
    fields, _, notes = month_of_weather(pattern=write_agera5(tmp_path, JUNE, [6000, 65533, 65534]))
    assert_allclose(fields[RAIN][:, 2], 0.65534 / 30, rtol=1e-6)
    assert "limit of 655 mm a month in 3 of the cells" in notes[0]


def test_a_month_without_one_of_its_files_is_named(tmp_path):
    pattern = write_agera5(tmp_path, JUNE)
    (tmp_path / "2020-06_precipitation-flux.tif").unlink()
    assert month_of_weather(pattern=pattern)[2] == ["2020-06 has no total_precipitation, so it is masked"]


def test_a_403_is_an_absent_month_only_if_another_month_reads(tmp_path):
    def respond(request):
        file = tmp_path / request.path.lstrip("/")
        return file_reply(file, request) if file.exists() else Reply(status=403)

    write_agera5(tmp_path, JUNE)
    with serve(respond) as server:
        source = WeatherSource(pattern=server.url + "/{month}_{band}.tif")
        scenes = inventory.search(source, HERE, Month(2020, 5).onwards(3), NETWORK).scenes
        assert [scene.month for scene in scenes] == [JUNE, JUNE]
        with pytest.raises(ReadError, match="HTTP 403"):
            inventory.search(source, HERE, [Month(2020, 5)], NETWORK)


def test_a_store_in_shards_is_read(tmp_path):
    days = pd.date_range("2020-06-01", periods=30)
    store = xr.load_dataset(write_weather(tmp_path / "plain", days, t2m=(290, "K"), tp=(2, "mm")), engine="zarr")
    encoding = {name: {"chunks": (5, 1, 1), "shards": (10, 3, 3)} for name in store}
    store.drop_encoding().to_zarr(tmp_path / "shards", zarr_format=3, encoding=encoding, consolidated=False)
    fields = month_of_weather(zarr=str(tmp_path / "shards"))[0]
    np.testing.assert_allclose(fields["temperature_2m"], 290)
