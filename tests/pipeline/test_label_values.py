"""Cells that are not what they seem: codes, sentinels, errors and dates."""

import re
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest

from prestomap.models.errors import ModelError
from prestomap.models.heads.targets import encode_targets
from prestomap.pipeline import JobError
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels.dates import label_dates
from prestomap.pipeline.labels.values import find_column, label_values

PATH = Path("a.csv")


def features_with(cells):
    return gpd.GeoDataFrame({"v": cells}, index=pd.RangeIndex(2, len(cells) + 2, name="line"))


def values_of(cells, task="classification", **settings):
    spec = Map(task=task, labels=str(PATH), column="v", **settings)
    return label_values(features_with(cells), "v", spec, PATH).values.tolist()


def months_of(cells):
    middles = label_dates(features_with(cells), "v", PATH)
    return [f"{int(middle // 12)}-{int(middle % 12) + 1:02}" for middle in middles]


@pytest.mark.parametrize("error", ["#REF!", "#DIV/0!", "#NAME?", "#N/A", "#NV", "#¡VALOR!", "#ЗНАЧ!", "Err:502"])
def test_a_spreadsheets_error_is_no_value_and_is_named(error, caplog):
    assert values_of(["oats", error, "#1"]) == ["oats", "#1"]
    assert values_of(["1.5", error, "2"], "regression") == [1.5, 2]
    assert caplog.text.count(f"`{error}` is taken to mean no value") == 2


def test_the_class_na_is_named_with_the_way_to_keep_it(caplog):
    assert values_of(["NA", "oats"]) == ["oats"]
    assert "`classes: {'NA': 'NA'}`" in caplog.text
    assert values_of(["NA", "oats"], classes={"NA": "NA"}) == ["NA", "oats"]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["01", "1", "1", "1,0", "1.0", "10"], ["1", "1", "1", "1", "1", "10"]),
        (["01", "02", "0"], ["01", "02", "0"]),
        (["1.1", "1.10", "1,000", "1"], ["1.1", "1.10", "1,000", "1"]),
        (np.array([1.1, 0.3, 211.2, 7], "float32"), ["1.1", "0.3", "211.2", "7"]),
        (["1.100000023841858", "1.100000000000001"], ["1.1", "1.100000000000001"]),
    ],
)
def test_codes_are_one_class_just_when_a_program_has_respelt_them(cells, classes):
    assert values_of(cells) == classes


def test_classes_finds_a_code_however_it_is_spelt():
    assert values_of(["01", "1,0", "2.5"], classes={"1": "oats", "2,5": "rye"}) == ["oats", "oats", "rye"]


def test_classes_cannot_tell_two_spellings_apart():
    with pytest.raises(JobError, match="`01` and `1` are spellings of one class"):
        values_of(["01", "1"], classes={"01": "oats", "1": "rye"})


def test_a_list_in_a_cell_is_several_classes():
    assert values_of([["oak", "ash"], np.array(["elm"])], "multilabel") == ["ash;oak", "elm"]


def test_wide_digits_are_numbers_and_a_superscript_is_not():
    assert values_of(["\uff11\uff0e\uff15", "\u22122"], "regression") == [1.5, -2]
    with pytest.raises(JobError, match="not a number"):
        values_of(["10²", "1"], "regression")


def test_round_thousands_are_not_taken_for_a_whole_number_with_zeros():
    assert values_of(["2.000", "1.250,5", "980,5"], "regression") == [2000, 1250.5, 980.5]


@pytest.mark.parametrize(
    ("others", "sentinel"),
    [
        (["-0.2", "0.8"], "-9999"),
        (["0", "14000"], "-9999.0"),
        (["0", "100"], "255"),
        (["-40", "40"], "-99"),
        (["500", "8000"], "9999"),
        (["3", "9"], "-9999.900390625"),
        (["3", "9"], "-3.4028234663852886e+38"),
        (["3", "9"], "1e39"),
    ],
)
def test_a_sentinel_among_measurements_is_refused_with_the_way_to_ignore_it(others, sentinel):
    with pytest.raises(JobError, match=f"line 4: .*{re.escape(f'{{{sentinel!r}: null}}')}"):
        values_of([*others, sentinel], "regression")
    assert values_of([*others, sentinel], "regression", classes={sentinel: None}) == list(map(float, others))


def test_a_measurement_that_only_looks_like_a_sentinel_is_kept():
    assert values_of(["-400", "-99", "255", "999", "1200"], "regression") == [-400, -99, 255, 999, 1200]
    assert values_of(["0", "254", "255"], "regression") == [0, 254, 255]
    assert values_of(["1", "2", "999"], "regression", classes={"999": "999"}) == [1, 2, 999]


def test_a_head_refuses_a_target_that_32_bits_cannot_hold():
    with pytest.raises(ModelError, match="too large to learn"):
        encode_targets(np.array([1, 1e39]), "regression")


def test_a_sentinel_among_classes_is_named(caplog):
    values_of(["1", "999", "-9999"])
    assert caplog.messages == [
        "a.csv: -9999 is taken to be a class. If it means no value, write `classes: {-9999: null}`."
    ]


@pytest.mark.parametrize(
    ("cells", "months"),
    [
        # Excel shows 43831 as 1 January 2020.
        (["43830", "43831", "43831,75", "2019-06-03"], ["2019-12", "2020-01", "2020-01", "2019-06"]),
        ([43830.0, 43831.0], ["2019-12", "2020-01"]),
        (["1577836800000", "1.5778E12"], ["2020-01", "2019-12"]),
        (["20190603", "3-Jun-19", "June 3, 19", "2019-06", "2019-06-03T10:00:00+02:00"], ["2019-06"] * 5),
        (["6/25/19", "7/3/19 10:30"], ["2019-06", "2019-07"]),
        (["3/6/19", "25/7/19"], ["2019-06", "2019-07"]),
        (["03/06/23", "13/06/23"], ["2023-06", "2023-06"]),
        (["03.06.23", "13.07.23"], ["2023-06", "2023-07"]),
        (["2023-01-01T01:00+03:00", "2023-01-01T00:30:00.000+0300", "20230101T010000+03"], ["2023-01"] * 3),
        (["2022-12-31 23:00:00-05:00", "2022-12-31T23:00Z", "Sat, 31 Dec 2022 23:00:00 -0500"], ["2022-12"] * 3),
        (["03.06.2019", "04.07.2019"], ["2019-06", "2019-07"]),
        (["25/06/2019", "07/25/2019"], ["2019-06", "2019-07"]),
    ],
)
def test_dates_as_people_and_programs_write_them(cells, months):
    assert months_of(cells) == months


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (["19-06-03", "19-06-25"], "could have the day or the year first"),
        (["Mon 03/06/2019"], "could have the day or the month first"),
        (["03 / 06 / 2019"], "could have the day or the month first"),
        (["00-06-19", "15-06-19"], "could have the day or the year first"),
        (["03/06/19", "04/06/19"], "could have the day or the month first"),
        (["25/06/2019", "07/25/2019", "03/04/2019"], "could have the day or the month first"),
        *(
            ([cell], "is not a date")
            for cell in ("Jun-19", "2019/20", "190603", "03062019", "18050", "today", "10:30", "-9999")
        ),
    ],
)
def test_a_date_in_doubt_is_refused(cells, problem):
    with pytest.raises(JobError, match=problem):
        months_of(cells)


def test_labels_without_a_date_are_counted(caplog):
    assert label_dates(features_with(["2019", "#REF!", ""]), "v", PATH).isna().tolist() == [False, True, True]
    assert "no date in 2 rows" in caplog.text


@pytest.mark.parametrize(
    ("wanted", "heading"),
    [("yield", "Yield (t/ha)"), ("Yield(2022)", "yield (2022)"), ("crop_type", "Crop type:"), ("a b", "a (x) b [y]")],
)
def test_a_column_is_found_without_its_case_punctuation_or_brackets(wanted, heading):
    assert find_column(gpd.GeoDataFrame({heading: [1]}), wanted, PATH) == heading


@pytest.mark.parametrize(
    ("wanted", "heading"),
    [("yield (2023)", "yield (2022)"), ("yield [kg]", "yield"), ("depth 1.5", "depth 15"), ("माल", "मूल")],
)
def test_another_column_is_never_read_in_place_of_the_one_that_is_named(wanted, heading):
    features = gpd.GeoDataFrame({heading: ["2022"]})
    with pytest.raises(JobError, match="has no column"):
        find_column(features, wanted, PATH)
    with pytest.raises(JobError, match="has no column"):
        label_dates(features, wanted, PATH)


@pytest.mark.parametrize(
    "codes", ["-9999 -9998", "9999 9998", "-99 -98", "999 998 997", "-88 -77", "-9998", "255 254", "32767 32761"]
)
def test_neighbouring_sentinels_are_all_named(codes):
    cells = ["1.2", "3.4", "5.1", *codes.split()]
    ignored = ", ".join(f"'{code}': null" for code in codes.split())
    with pytest.raises(JobError, match=re.escape(f"{{{ignored}}}")):
        values_of(cells, "regression")
    assert values_of(cells, "regression", classes=dict.fromkeys(codes.split())) == [1.2, 3.4, 5.1]


@pytest.mark.parametrize("numbers", [range(992, 1004), range(-99, -84), range(256), [200, 500, 800, 998]])
def test_measurements_next_to_a_sentinel_are_kept(numbers):
    assert values_of(list(map(str, numbers)), "regression") == list(numbers)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
@pytest.mark.parametrize("code", ["3.30101E+09", "3,30101E+09"])
def test_a_code_that_a_spreadsheet_has_rounded_is_refused(code, task):
    with pytest.raises(JobError, match=r"line 3: .*a spreadsheet has rounded"):
        values_of(["3301010101", code], task)


def test_classes_says_what_a_rounded_code_is():
    assert values_of(["3301010101", "3.30101E+09"], classes={"3.30101E+09": "3301010101"}) == ["3301010101"] * 2


def test_a_forms_choices_are_told_by_the_columns_beside_them():
    features = features_with(["maize winter wheat", "winter wheat maize", "", "beans, dry maize", "rye"])
    features["v/maize"] = ["1", "1", "", "1", "1"]
    features["v/winter wheat"] = ["1", "1", "", "0", "0"]
    features["v/beans, dry"] = ["0", "0", "", "1", "0"]
    values = label_values(features, "v", Map(task="multilabel", labels=str(PATH), column="v"), PATH).values
    assert values.to_dict() == {2: "maize;winter wheat", 3: "maize;winter wheat", 5: "beans, dry;maize", 6: "rye"}


@pytest.mark.parametrize("cells", [["maize beans", "beans maize"], ["maize beans", "maize", "beans"]])
def test_choices_with_only_spaces_between_them_are_refused(cells):
    with pytest.raises(JobError, match=r"line 2: .*one class or several"):
        values_of(cells, "multilabel")


def test_classes_says_whether_a_space_parts_two_classes():
    cells = ["maize beans", "maize", "beans"]
    assert values_of(cells, "multilabel", classes={"maize beans": "maize; beans"})[0] == "beans;maize"
    assert values_of(cells, "multilabel", classes={"maize beans": "maize beans"})[0] == "maize beans"


def test_a_class_may_have_a_space_in_its_name(caplog):
    assert values_of(["oak wood; oak", "wood"], "multilabel") == ["oak;oak wood", "wood"]
    assert not caplog.text
    assert values_of(["winter wheat", "wheat"], "multilabel") == ["winter wheat", "wheat"]
    assert "`winter wheat` is taken to be one class" in caplog.text
