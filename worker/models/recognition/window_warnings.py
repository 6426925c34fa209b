"""A recogniser's warnings and errors about a span of the recording."""

from speechfleet.contract.errors import FleetError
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


def wrong_language_warning(given: str, found: str) -> JobWarning:
    message = (
        f"The job's language is {given!r}, but the speech seems to be {found!r}. Correct it, or leave it out."
    )
    return JobWarning(code="wrong_language", message=message)


def overflow_error(window: Window) -> FleetError:
    return FleetError(
        "unit_failed",
        f"The model gave NaN from {window.start:.2f} s to {window.end:.2f} s, as when it overflows 16-bit numbers on a "
        'GPU. Use another model, or give its unit device = "cpu".',
    )
