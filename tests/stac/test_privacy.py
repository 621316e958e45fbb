"""Invented credentials, in every part of a URL that can hold one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prestomap.stac.privacy import public_site, public_url, redact

URLS = [
    "https://me@org.test:SECRET@host.test/catalog.json",
    "https://me:p@SECRET@host.test/catalog.json",
    "https://SECRET@host.test:8443",
    "https://me:pa/SECRET@host.test/catalog.json",
    "https://host.test/catalog.json?SECRET",
    "https://host.test/a.tif?mail=me@org.test&token=SECRET",
    "https://host.test/catalog.json#SECRET",
    "https://host.test/SECRET/stac/catalog.json",
    "https://host.test/stac/SECRET",
    "https://host.test/stac/SECRET.json",
    "s3://key:SECRET@bucket/a.tif",
    "ray://me:SECRET@host.test:10001",
]


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("text", ["{}", "{} failed.", "'/vsicurl/{}' is not a raster", "(see {}), and {}"])
def test_no_part_of_a_url_that_may_be_a_credential_survives(url, text):
    redacted = redact(text.format(url, url))
    assert "SECRET" not in redacted + public_url(url) + public_site(url)
    assert redact(redacted) == redacted


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:pw@host.test/key/T31/B04.tif?sig=1 is gone.", "https://host.test/.../B04.tif is gone."),
        ("B04.tif?token, band 1: read failed", "B04.tif band 1: read failed"),
        ("There is no file at /jobs/https:/me:pw@host.test/a.csv.", "There is no file at /jobs/https://host.test/...."),
        ("s3://bucket/out/maps.zarr is not complete.", "s3://bucket/out/maps.zarr is not complete."),
        ("Did you mean `crop`? Or http://127.0.0.1:8265.", "Did you mean `crop`? Or http://127.0.0.1:8265."),
        ("https://earth-search.aws.element84.com/v1/search?a=b", "https://earth-search.aws.element84.com/v1/search"),
    ],
)
def test_what_an_operator_needs_stays(text, expected):
    assert redact(text) == expected


@given(st.text("ab@:%$!'(),;=&", max_size=8), st.text("ab@:%$!'(),;=&", max_size=8))
def test_any_user_and_password_go(user, password):
    assert redact(f"At http://{user}:{password}@host.test/a.tif now") == "At http://host.test/a.tif now"
