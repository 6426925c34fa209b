"""The route for forced alignment."""

from rig import media


def test_align_times_a_text(front, sample):
    found = front.http.post(
        "/v1/align", data={"text": media.TEXT}, files={"file": sample.read_bytes()}
    ).json()
    assert [word["word"] for segment in found["segments"] for word in segment["words"]] == media.TEXT.split()
