"""Showing a URL without the secrets that it may hold."""

import re


def without_secrets(url: str) -> str:
    """A URL without its user, password and query, so that it is safe to show."""
    return re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0] if "://" in url else url
