import pytest

from speechfleet.contract import FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.string_fields import read_cell


@pytest.mark.parametrize("text", ["Ann Lee,Bo", " Ann Lee; Bo;", "Ann Lee\tBo", "Ann Lee,\r\nBo\r\n"])
@pytest.mark.parametrize("name", ["keywords", "channel_names"])
def test_list_reads_the_same_from_a_string_and_from_a_cell(name, text):
    request = TranscribeRequest.parse({"audio": "/a", name: text})
    assert getattr(request, name) == read_cell(name, text) == ["Ann Lee", "Bo"]


def test_missing_channel_name_is_refused_so_that_no_name_shifts():
    with pytest.raises(FleetError, match="channel_names"):
        TranscribeRequest.parse({"audio": "/a", "channel_names": read_cell("channel_names", ",Bo")})
