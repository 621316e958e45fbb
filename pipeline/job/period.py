"""Months and periods, as the job file writes them."""

import math
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from prestomap.stac.months import Month
from prestomap.stac.settings import Section

_MONTH_SPELLINGS = ("%Y-%m", "%Y/%m", "%Y.%m", "%m/%Y", "%m-%Y", "%m.%Y", "%b %Y", "%B %Y", "%Y-%m-%d", "%Y/%m/%d")
_FIRST_YEAR = 1940


def _month(value: object) -> Month:
    for spelling in _MONTH_SPELLINGS:
        try:
            moment = datetime.strptime(str(value).strip(), spelling).replace(tzinfo=UTC)
        except ValueError:
            continue
        if moment.day != 1:
            raise ValueError(f"periods are whole calendar months; write {Month.of(moment)}")
        if moment.year < _FIRST_YEAR or moment > datetime.now(UTC):
            raise ValueError(f"there is no data for that month; choose one from {_FIRST_YEAR} to the present")
        return Month.of(moment)
    raise ValueError("this is not a month; write it as YYYY-MM, such as 2021-03")


MonthField = Annotated[Month, PlainValidator(_month), PlainSerializer(str)]


class Period(Section):
    """From `start`; or the `last` so many complete months, ending `lag` months earlier."""

    start: MonthField
    months: int = Field(default=12, ge=1, le=24)
    last: int | None = Field(default=None, ge=1, le=24)
    lag: int = Field(default=0, ge=0, le=24)

    @model_validator(mode="before")
    @classmethod
    def _from_today(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not {"last", "lag"} & value.keys():
            return value
        last, lag = (str(value.get(key, 0)) for key in ("last", "lag"))
        if {"start", "months"} & value.keys() or not (last.isdigit() and lag.isdigit() and 1 <= int(last) <= 24):
            raise ValueError("give either `start` and `months`, or `last` as a number of months from 1 to 24")
        return value | {"start": Month.of(datetime.now(UTC)) + -(int(last) + int(lag)), "months": last}

    def nearest(self, middle: float) -> "Period":
        """The same calendar months in the past or present year that centres best on a moment.

        `middle` is in months after this period's start. At a draw, the year nearer to this period's wins.
        """
        distance = (middle - self.months / 2) / 12
        years = int(math.copysign(math.ceil(abs(distance) - 0.5), distance))
        years = min(years, max(0, (Month.of(datetime.now(UTC)) - self.start) // 12))
        return Period(start=self.start + 12 * years, months=self.months)

    @property
    def each_month(self) -> tuple[Month, ...]:
        return self.start.onwards(self.months)

    def __str__(self) -> str:
        return f"{self.start}_{self.each_month[-1]}"
