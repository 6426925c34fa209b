import pytest

from speechfleet.contract import FleetError
from speechfleet.contract.requests import TranscribeRequest


@pytest.mark.parametrize("fields", [{"max_speakers": 3}, {"num_speakers": 2}, {"diarize": True}])
def test_refusal_beside_split_channels_names_the_field_that_was_given(fields):
    with pytest.raises(FleetError, match=f"can't go with {next(iter(fields))}"):
        TranscribeRequest.parse({"audio": "a.wav", "split_channels": True} | fields)
