import pytest

from speechfleet.client.transports.expected_audio import expected_audio_seconds
from speechfleet.store.files.joining import wav_header
from speechfleet.store.jobs.spec import JobSpec


@pytest.mark.parametrize("seconds", [60, 7_200])
def test_wav_whose_header_has_no_length_reserves_what_its_size_holds(tmp_path, seconds):
    with (tmp_path / "a.wav").open("wb") as file:
        file.write(wav_header(16_000, None))
        file.truncate(32_000 * seconds)
    spec = JobSpec(task="speechfleet.transcribe", unit="asr", priority="normal", upload=file.name)
    assert expected_audio_seconds(spec) == seconds
