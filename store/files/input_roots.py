"""Whether a job may name a location. It must lie under one of the `input_roots`: folders or URL prefixes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from speechfleet.store.files.transfer import local_path

_LOCAL = ("/", "file://")


def is_within(location: str, roots: Sequence[str]) -> bool:
    if location.startswith(_LOCAL):
        named = local_path(location)
        if not named.startswith("/") or "\0" in named:
            return False
        path = Path(os.path.realpath(named))
        folders = [root.removeprefix("file://") for root in roots if root.startswith(_LOCAL)]
        return any(path.is_relative_to(os.path.realpath(folder)) for folder in folders)
    # Look for ".." as a server might see it: some drop what follows a semicolon, and a proxy may unescape twice.
    segments = re.split(r"[/\\;]", unquote(unquote(location.partition("?")[0])))
    # The slash keeps s3://calls from admitting s3://calls-private, and a host from admitting a longer one.
    return ".." not in segments and any(
        location.startswith(root.rstrip("/") + "/") for root in roots if "://" in root
    )


def shared_roots(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """The URL prefixes that cover exactly what lies within both lists."""
    shared = [root for root in first if is_within(f"{root}/", second)]
    shared += [root for root in second if is_within(f"{root}/", first)]
    return list(dict.fromkeys(shared))


def may_be_within(location: str, root: str) -> bool:
    """Whether any server could resolve a URL to one under `root`, by unescaping it or dropping empty segments."""

    def segments(url: str) -> list[str]:
        path = unquote(unquote(re.sub(r"^[^/]*://([^/]*@)?", "", url.partition("?")[0]))).lower()
        return [segment for segment in re.split(r"[/\\]", path) if segment not in ("", ".")]

    return "://" in root and segments(location)[: len(segments(root))] == segments(root)
