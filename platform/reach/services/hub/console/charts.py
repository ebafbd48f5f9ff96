"""SVG coordinates for the charts of the overview page."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from reach.services.hub.console import formats

LEFT, RIGHT, TOP, BOTTOM = 48, 352, 10, 140


class DataPoint(NamedTuple):
    x: float
    y: float
    title: str


class Chart(NamedTuple):
    series: dict[str, list[list[DataPoint]]]  # Segments by field. A gap in the data ends a segment.
    step_width: float
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def round_up_axis_limit(value: float) -> float:
    """Round `value` up to an even multiple of a power of ten, so that the middle tick is also a round number."""
    magnitude: float = 10.0 ** math.floor(math.log10(max(value, 2)))
    return next(magnitude * step for step in (2, 4, 6, 8, 10) if magnitude * step >= value)


def build_chart(
    statistics: dict[str, Any], now: float, fields: list[str], format_value: Callable[[float], str], y_max: float = 0
) -> Chart:
    """Return a chart of `fields` in the timeline of `statistics`. The y axis fits the data unless `y_max` is set."""
    step_s, start = int(statistics["step_s"]), formats.parse_time(statistics["since"]).timestamp()
    points = {formats.parse_time(point["at"]).timestamp(): point for point in statistics["timeline"]}
    times = [start + index * step_s for index in range(int((now - start) // step_s) + 1)]
    width = (RIGHT - LEFT) / len(times)
    y_max = y_max or round_up_axis_limit(
        max((point[name] or 0 for point in points.values() for name in fields), default=0)
    )
    time_format = "%H:%M" if now - start < 2 * 86_400 else "%b %d"

    def scale_x(at: float) -> float:
        return round(LEFT + ((at - start) / step_s + 0.5) * width, 1)

    def scale_y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / y_max, 1)

    def build_point(at: float, name: str) -> DataPoint:
        return DataPoint(
            scale_x(at), scale_y(points[at][name]), f"{formats.format_time(at)}: {format_value(points[at][name])}"
        )

    def build_segments(name: str) -> list[list[DataPoint]]:
        segments = groupby(times, lambda at: points.get(at, {}).get(name) is not None)
        return [[build_point(at, name) for at in segment] for is_measured, segment in segments if is_measured]

    return Chart(
        {name: build_segments(name) for name in fields},
        width,
        [
            (scale_x(at), f"{formats.parse_time(at):{time_format}}")
            for at in times[len(times) // 8 :: max(len(times) // 4, 1)]
        ],
        [(scale_y(y_max * share), format_value(y_max * share)) for share in (0, 0.5, 1)],
    )
