"""Showing a file's name, or a URL without the secrets that it may hold."""

import re

_MAX_NAME_CHARACTERS = 500


def without_secrets(url: str) -> str:
    """A URL without its user, password and query, so that it is safe to show."""
    return re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0] if "://" in url else url


def shown_name(location: str) -> str:
    """A file's name without its folders, or a URL without its secrets and fragment, as valid and short text."""
    if "://" not in location or location.startswith("file://"):
        name = location.rpartition("/")[2]
    else:
        name = re.sub(
            r"^(https?://[^#]*)#.*", r"\1", without_secrets(location), flags=re.IGNORECASE | re.DOTALL
        )
    return name[-_MAX_NAME_CHARACTERS:].encode(errors="backslashreplace").decode()
