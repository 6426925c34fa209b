"""Kokoro's real voices, from its makers' npm package, since not every mirror of its hub repository has them."""

import base64
import hashlib
import io
import tarfile
from pathlib import Path

import httpx2
from filelock import FileLock

from rig import CACHE

MODEL = "onnx-community/Kokoro-82M-v1.0-ONNX"
_PACKAGE = "https://registry.npmjs.org/kokoro-js/-/kokoro-js-1.2.1.tgz"
_SHA512 = "oq0HZJWis3t8lERkMJh84WLU86dpYD0EuBPtqYnLlQzyFP1OkyBRDcweAqCfhNOpltyN9j/azp1H6uuC47gShw=="


def kokoro_voices():
    CACHE.mkdir(parents=True, exist_ok=True)
    folder = CACHE / "kokoro-voices"
    with FileLock(CACHE / "kokoro-voices.lock"):
        if not folder.exists():
            data = httpx2.get(_PACKAGE, follow_redirects=True, timeout=120).raise_for_status().content
            assert base64.b64encode(hashlib.sha512(data).digest()).decode() == _SHA512
            draft = folder.with_suffix(".draft")
            draft.mkdir(exist_ok=True)
            with tarfile.open(fileobj=io.BytesIO(data)) as package:
                for member in package:
                    if member.name.startswith("package/voices/"):
                        (draft / Path(member.name).name).write_bytes(package.extractfile(member).read())
            draft.rename(folder)
    return folder
