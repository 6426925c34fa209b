import numpy as np
import pytest

from rig import media
from rig.units import source
from speechfleet.contract import FleetError
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.decoding.tracks import with_track


def read(path, track=None, language=None):
    """The seconds of the track that is read, and the warnings."""
    chosen, warnings = with_track(source(path), track, language)
    return round(len(np.concatenate(list(Recording(chosen)))) / media.RATE), [each.code for each in warnings]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_track_is_the_one_asked_for_or_in_the_language_or_the_default(tmp_path, name):
    path = media.save_tracks(tmp_path / name, ger=media.hiss(1), eng=media.hiss(2), fra=media.hiss(3))
    unread = ["tracks_unread"]
    assert [read(path, language=each) for each in (None, "de", "en", "fr", "ja")] == [
        (seconds, unread) for seconds in (1, 1, 2, 3, 1)
    ]
    assert read(path, 3, "en") == (3, [])
    with pytest.raises(FleetError, match="no audio track 4, only 3"):
        read(path, 4)


def test_silent_track_is_passed_over(tmp_path):
    path = media.save_tracks(tmp_path / "a.mp4", eng=media.silence(1), und=media.hiss(2))
    assert read(path, language="en") == (2, ["tracks_unread"])


def test_only_track_gives_no_warning(sample):
    assert read(sample, language="de")[1] == read(sample, 1)[1] == []
