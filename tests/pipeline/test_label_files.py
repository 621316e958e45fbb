"""Label files as spreadsheets, forms and other tools save them."""

import json
import re
import zipfile

import geopandas as gpd
import numpy as np
import openpyxl
import pandas as pd
import pytest
import shapely

from prestomap.pipeline import Job, JobError
from prestomap.pipeline.job.fields import VectorFile
from prestomap.pipeline.labels.dates import label_dates
from prestomap.pipeline.labels.region import read_region
from prestomap.pipeline.labels.values import find_column
from prestomap.pipeline.labels.vectors import read_features

LONS = [3.01, 3.02, 3.03]
LATS = [50.5, 50.25, 50.125]
FRENCH = ["Jachère", "Maïs", "Blé d\u2019hiver"]
CHINESE = ["休耕", "玉米", "水稻"]
RUSSIAN = ["пар", "пшеница", "ячмень"]
POINTS = shapely.points(LONS, LATS)


def rows_of(path, column="crop", **settings):
    features = read_features(path, VectorFile(**settings))
    names = features[find_column(features, column, path)]
    return sorted(zip(features.geometry.x, features.geometry.y, names, strict=True))


def rows_with(names):
    return list(zip(LONS, LATS, names, strict=True))


def table_with(names):
    return pd.DataFrame({"lon": LONS, "lat": LATS, "crop": names})


def write_shapefile(path, names, encoding, column="crop", code_page=0):
    """With no .cpg, and by default no code page in the .dbf's header."""
    gpd.GeoDataFrame({column: names}, geometry=POINTS, crs=4326).to_file(path, encoding=encoding)
    path.with_suffix(".cpg").unlink(missing_ok=True)
    dbf = path.with_suffix(".dbf").read_bytes()
    path.with_suffix(".dbf").write_bytes(dbf[:29] + bytes([code_page]) + dbf[30:])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("windows.csv", {"sep": ";", "decimal": ",", "encoding": "cp1252"}),
        ("unicode.txt", {"sep": "\t", "encoding": "utf-16"}),
        ("macintosh.csv", {"lineterminator": "\r"}),
    ],
)
def test_excels_kinds_of_text_need_no_key(tmp_path, name, options):
    table_with(FRENCH).to_csv(tmp_path / name, index=False, **options)
    assert rows_of(tmp_path / name) == rows_with(FRENCH)


@pytest.mark.parametrize("sign", ["™", "№", "✓ lúa", "Ⅱ"])
def test_sound_utf8_is_never_taken_for_windows_1252(tmp_path, sign):
    write_shapefile(tmp_path / "a.shp", [sign, "wheat", "wheat"], "utf-8")
    assert rows_of(tmp_path / "a.shp") == rows_with([sign, "wheat", "wheat"])


def test_only_windows_1252_that_was_not_named_is_remarked_on(tmp_path, caplog):
    table_with(FRENCH).to_csv(tmp_path / "utf8.csv")
    table_with(FRENCH).to_csv(tmp_path / "windows.csv", encoding="cp1252")
    rows_of(tmp_path / "utf8.csv")
    rows_of(tmp_path / "windows.csv", encoding="windows-1252")
    assert not caplog.text
    rows_of(tmp_path / "windows.csv")
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize(("names", "encoding"), [(CHINESE, "GBK"), (RUSSIAN, "windows-1251")])
def test_encoding_names_any_other_for_a_table_and_a_shapefile(tmp_path, names, encoding):
    table_with(names).to_csv(tmp_path / "a.csv", encoding=encoding)
    write_shapefile(tmp_path / "a.shp", names, encoding)
    assert rows_of(tmp_path / "a.csv", encoding=encoding) == rows_with(names)
    assert rows_of(tmp_path / "a.shp", encoding=encoding) == rows_with(names)


def test_text_in_another_encoding_is_shown_with_the_key_that_mends_it(tmp_path, caplog):
    write_shapefile(tmp_path / "a.shp", CHINESE, "gbk")
    rows_of(tmp_path / "a.shp")
    assert "玉米".encode("gbk").decode("cp1252") in caplog.text
    assert "name its `encoding`" in caplog.text
    with pytest.raises(JobError, match="is not text in utf_8"):
        rows_of(tmp_path / "a.shp", encoding="utf-8")


@pytest.mark.parametrize(("names", "encoding"), [(FRENCH, "cp1252"), (FRENCH, "utf-8"), (CHINESE, "utf-8")])
def test_a_shapefile_without_a_cpg_keeps_its_names_and_headings(tmp_path, names, encoding):
    write_shapefile(tmp_path / "a.shp", names, encoding, column="variété")
    assert rows_of(tmp_path / "a.shp", "variété") == rows_with(names)


def test_a_cpg_is_believed_unless_encoding_says_otherwise(tmp_path):
    write_shapefile(tmp_path / "a.shp", RUSSIAN, "cp1251")
    (tmp_path / "a.cpg").write_text("1251")
    assert rows_of(tmp_path / "a.shp") == rows_with(RUSSIAN)
    (tmp_path / "a.cpg").write_text("1252")
    assert rows_of(tmp_path / "a.shp", encoding="cp1251") == rows_with(RUSSIAN)


def test_error_cells_beside_the_labels_and_on_other_sheets_do_no_harm(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["lon", "lat", "crop", "check"])
    for row in rows_with(FRENCH):
        book.active.append([*row, "#N/A"])
    book.create_sheet("sums").append(["#DIV/0!"])
    book.save(tmp_path / "a.xlsx")
    assert rows_of(tmp_path / "a.xlsx") == rows_with(FRENCH)


def test_a_kmz_gives_the_columns_of_every_folder_and_the_folders_names(tmp_path):
    loose, north, south = (
        f'<Placemark><ExtendedData><SchemaData schemaUrl="#s"><SimpleData name="crop">{crop}</SimpleData></SchemaData>'
        f"</ExtendedData><Point><coordinates>{lon},{lat}</coordinates></Point></Placemark>"
        for lon, lat, crop in rows_with(FRENCH)
    )
    kml = (
        '<kml xmlns="http://www.opengis.net/kml/2.2"><Document><name>top</name>'
        f'<Schema name="s" id="s"><SimpleField name="crop" type="string"/></Schema>{loose}'
        f"<Folder><name>seen</name>{north}<Folder><name>seen</name>{south}</Folder></Folder></Document></kml>"
    )
    with zipfile.ZipFile(tmp_path / "a.kmz", "w") as archive:
        archive.writestr("doc.kml", kml)
    assert rows_of(tmp_path / "a.kmz") == rows_with(FRENCH)
    assert rows_of(tmp_path / "a.kmz", "folder") == rows_with(["top", "seen", "seen"])


def test_files_of_one_name_in_an_archives_folders_are_told_apart(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for year, names in (("2019", FRENCH), ("2020", RUSSIAN)):
            write_shapefile(tmp_path / "fields.shp", names, "utf-8")
            for part in tmp_path.glob("fields.*"):
                archive.write(part, f"{year}/{part.name}")
    with pytest.raises(JobError, match=re.escape("2019/fields.shp:fields, 2020/fields.shp:fields. Choose")):
        rows_of(tmp_path / "a.zip")
    assert rows_of(tmp_path / "a.zip", layer="2019/fields.shp:fields") == rows_with(FRENCH)


@pytest.mark.parametrize("name", ["a.shp", "a.gpkg", "a.zip", "a.parquet"])
def test_a_path_may_hold_the_characters_of_a_url(tmp_path, name):
    folder = tmp_path / "plain"
    folder.mkdir()
    features = gpd.GeoDataFrame({"crop": FRENCH}, geometry=POINTS, crs=4326)
    features.to_file(folder / "a.shp")
    features.to_file(folder / "a.gpkg")
    features.to_parquet(folder / "a.parquet")
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.write(folder / "a.gpkg", "a.gpkg")
    folder = folder.rename(tmp_path / "done! #2; 100% {new}?")
    assert rows_of(folder / name) == rows_with(FRENCH)


def kobo_table(**columns):
    answer = [f"{lat} {lon} 12 5" for lon, lat in zip(LONS, LATS, strict=True)]
    question = {"Plot (GPS)": answer, "_Plot (GPS)_latitude": LATS, "_Plot (GPS)_longitude": LONS}
    return pd.DataFrame({**columns, **question, "crop": FRENCH})


def test_kobotoolbox_is_located_by_the_question_that_was_answered(tmp_path):
    table = kobo_table(_start_latitude="", _start_longitude="", first="x", second="y")
    table.rename(columns={"first": "If other", "second": "If other"}).to_csv(tmp_path / "a.csv", sep=";", index=False)
    assert rows_of(tmp_path / "a.csv") == rows_with(FRENCH)
    with pytest.raises(JobError, match="two columns called `if other`"):
        rows_of(tmp_path / "a.csv", "if other")


def test_a_form_with_two_locations_is_refused(tmp_path):
    kobo_table(_home_latitude=50, _home_longitude=3).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(JobError, match=re.escape("several locations: `_home_longitude`, `_Plot (GPS)_longitude`")):
        rows_of(tmp_path / "a.csv")


def test_earth_engine_is_located_by_its_geojson(tmp_path):
    points = [json.dumps({"geodesic": False, "type": "Point", "coordinates": [x, y]}) for x, y, _ in rows_with(FRENCH)]
    pd.DataFrame({"system:index": [0, 1, 2], "crop": FRENCH, ".geo": points}).to_csv(tmp_path / "a.csv", index=False)
    assert rows_of(tmp_path / "a.csv") == rows_with(FRENCH)


@pytest.mark.parametrize("columns", [["lon", "lat", "geometry"], ["lon", "lat"], ["geometry"]])
def test_parquet_without_geo_metadata_is_located_by_its_columns(tmp_path, columns):
    table = table_with(FRENCH).assign(geometry=shapely.to_wkb(POINTS), valid_time=np.datetime64("2022-06-01"))
    table.set_index("crop")[[*columns, "valid_time"]].to_parquet(tmp_path / "a.geoparquet")
    assert rows_of(tmp_path / "a.geoparquet") == rows_with(FRENCH)


def test_a_quote_that_is_never_closed_does_not_swallow_the_rows_below(tmp_path):
    (tmp_path / "a.csv").write_text('lon,lat,crop\n3,50,oats\n3,51,"rye\n3,52,oats\n')
    with pytest.raises(JobError, match="line 3 opens a quote"):
        rows_of(tmp_path / "a.csv")


def test_a_prj_that_is_not_utf8_is_named(tmp_path):
    write_shapefile(tmp_path / "a.shp", FRENCH, "utf-8")
    prj = tmp_path / "a.prj"
    prj.write_text(prj.read_text().replace("WGS_1984", "Système"), encoding="cp1252")
    with pytest.raises(JobError, match=re.escape("Remove any .prj file")):
        rows_of(tmp_path / "a.shp")


def test_a_region_is_read_like_labels(tmp_path):
    (tmp_path / "a.csv").write_text('名称,wkt\n水田,"POLYGON ((3 50, 4 50, 4 51, 3 50))"', encoding="gbk")
    job = Job(region={"file": "a.csv", "encoding": "gbk"}, period={"start": "2021-03"}, output="out").at(tmp_path)
    assert read_region(job).bounds == (3, 50, 4, 51)


@pytest.mark.parametrize("names", [["açaí", "feijão", "café", "maçã"], ["AÇAÍ", "MAÇÃ"]])
def test_windows_1252_may_be_full_of_accents(tmp_path, names):
    table = pd.DataFrame({"lon": 3.0123456, "lat": 50.1234567, "crop": names * 4})
    table.to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False, encoding="cp1252")
    assert {name for _, _, name in rows_of(tmp_path / "a.csv")} == set(names)


@pytest.mark.parametrize("name", ["fields/a.shp", "fields", "a.zip"])
@pytest.mark.parametrize(
    ("names", "encoding", "code_page", "cpg"),
    [
        (FRENCH, "utf-8", 87, ""),
        (FRENCH, "cp1252", 87, ""),
        (RUSSIAN, "cp1251", 201, ""),
        (RUSSIAN, "cp1251", 87, "1251"),
    ],
)
def test_the_code_page_ansi_states_no_encoding(tmp_path, name, names, encoding, code_page, cpg):
    (tmp_path / "fields").mkdir()
    write_shapefile(tmp_path / "fields/a.shp", names, encoding, code_page=code_page)
    if cpg:
        (tmp_path / "fields/a.cpg").write_text(cpg)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for part in (tmp_path / "fields").iterdir():
            archive.write(part, f"fields/{part.name}")
    assert rows_of(tmp_path / name) == rows_with(names)


@pytest.mark.parametrize("column", ["crop", "variété"])
def test_a_cpg_that_wrongly_says_utf8_is_named(tmp_path, column):
    write_shapefile(tmp_path / "a.shp", FRENCH, "cp1252", column)
    (tmp_path / "a.cpg").write_text("UTF-8")
    with pytest.raises(JobError, match=r"\.cpg.*`encoding: windows-1252`"):
        rows_of(tmp_path / "a.shp", column)
    assert rows_of(tmp_path / "a.shp", column, encoding="windows-1252") == rows_with(FRENCH)


@pytest.mark.parametrize(
    ("column", "write"),
    [("WKT", shapely.to_wkt), ("geometry", lambda shape: shape.wkb_hex), (".geo", shapely.to_geojson)],
)
def test_polygons_are_used_in_place_of_their_centres(tmp_path, column, write):
    field = shapely.box(3, 50, 4, 51)
    shapes = [write(field), "", write(shapely.Point(0, 0))]
    table_with(FRENCH).assign(**{column: shapes}).to_csv(tmp_path / "a.csv", index=False)
    features = read_features(tmp_path / "a.csv", VectorFile())
    assert shapely.equals(features.geometry.to_numpy(), [field, *POINTS[1:]]).all()


def test_a_polygon_that_is_cut_short_is_not_replaced_by_its_centre(tmp_path):
    table_with(FRENCH).assign(wkt="POLYGON ((3 50, 4 5").to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(JobError, match="line 2: `wkt` is not WKT"):
        rows_of(tmp_path / "a.csv")


def test_a_geometry_column_without_shapes_leaves_the_points(tmp_path):
    table_with(FRENCH).assign(geometry=["Polygon", "", "12"]).to_csv(tmp_path / "a.csv", index=False)
    assert rows_of(tmp_path / "a.csv") == rows_with(FRENCH)


def test_a_workbooks_error_keeps_its_word(tmp_path):
    table_with(["#REF!", "#DIV/0!", 7.0]).to_excel(tmp_path / "a.xlsx", index=False)
    assert rows_of(tmp_path / "a.xlsx") == rows_with(["#REF!", "#DIV/0!", "7"])


def test_an_old_workbook_is_to_be_saved_as_xlsx(tmp_path):
    (tmp_path / "a.xls").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600))
    with pytest.raises(JobError, match=r"Save it as \.xlsx"):
        rows_of(tmp_path / "a.xls")


def test_times_with_several_offsets_keep_their_local_month(tmp_path):
    path = tmp_path / "a.geojson"
    times = ["2023-01-01T01:00:00+03:00", "2023-01-31T23:00:00-05:00", None]
    path.write_text(gpd.GeoDataFrame({"seen": times}, geometry=POINTS, crs=4326).to_json())
    months = label_dates(read_features(path, VectorFile()), "seen", path)
    np.testing.assert_array_equal(months, [2023 * 12 + 0.5, 2023 * 12 + 0.5, np.nan])
