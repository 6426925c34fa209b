"""A recogniser's warnings about a span of the recording."""

from speechfleet.contract.results import JobWarning
from speechfleet.worker.audio.windows import Window


def window_warning(window: Window, code: str, message: str) -> JobWarning:
    """A warning with the window's times, which are also appended to `message`."""
    start, end = round(window.start, 3), round(window.end, 3)
    return JobWarning(
        code=code, message=f"{message}, from {start:.2f} s to {end:.2f} s.", start=start, end=end
    )


def unread_speech_warning(window: Window) -> JobWarning:
    message = "There seems to be speech, but the model found no words in it"
    return window_warning(window, "unread_speech", message)
