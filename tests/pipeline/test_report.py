"""Parts of the report that need no map."""

import base64
import io

import numpy as np
from PIL import Image

from prestomap.pipeline.results.reporting.area_chart import Bar, area_chart
from prestomap.pipeline.results.reporting.meteor import sensitivity_picture


def test_a_negligible_fall_is_drawn_pale_and_a_large_one_deep_red():
    def colour(fall):
        url = sensitivity_picture(np.full((1, 1), fall, np.float32))
        return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).getpixel((0, 0))[:3]

    assert min(colour(0.004)) > 235
    red, green, blue = colour(0.6)
    assert red > 90 > 40 > max(green, blue)


def test_the_chart_has_the_largest_classes_and_prefers_estimates():
    area = {"classes": {f"crop {size}": {"hectares": size} for size in range(15)}}
    chart = area_chart(area, None)
    assert [bar.hectares for bar in chart.bars] == list(range(14, 2, -1))
    assert chart.left_out == 3
    assert area_chart(area, {"area_ha": {"rye": {"estimate": 9, "ci95": 2}}}).bars == [Bar("rye", 9, 2)]
