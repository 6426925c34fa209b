from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speechfleet.contract.sizes import parse_size

UNITS = {"kB": 10**3, "M": 10**6, "gb": 10**9, "KiB": 2**10, "Gi": 2**30, "TIB": 2**40}


@pytest.mark.parametrize(
    ("size", "count"), [("5. GB", 5 * 10**9), ("4.1 GB", 4_100_000_000), (".5k", 500), (1e9, 10**9)]
)
def test_size_is_exact(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize("size", [0.5, "1.5", "0.0001k", "1,5 GB", "-1", "1iB", True, "9" * 400, ""])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(size)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.decimals("0.01", 10**6, places=2), st.sampled_from(["", " ", "\xa0"]), st.sampled_from(list(UNITS)))
def test_any_number_with_a_unit_is_their_product(number, gap, unit):
    assert parse_size(f" {number}{gap}{unit}") == int(Decimal(number) * UNITS[unit])
