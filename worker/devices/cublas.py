"""CTranslate2's wheel brings no cuBLAS, and looks for version 12 by name alone."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

_NAMES = ("libcublasLt.so.12", "libcublas.so.12")


def load_cublas() -> bool:
    """Load pip's copy by its path, so that CTranslate2 finds it with no LD_LIBRARY_PATH."""
    for name in _NAMES:
        for folder in sys.path:
            with suppress(OSError):
                ctypes.CDLL(str(Path(folder, "nvidia", "cublas", "lib", name)), ctypes.RTLD_GLOBAL)
                break
    try:
        ctypes.CDLL(_NAMES[-1])
    except OSError:
        return False
    return True
