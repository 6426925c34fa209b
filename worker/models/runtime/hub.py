"""Finding a model's files: in a folder, in the hub's cache, or by downloading them."""

import hashlib
import io
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.transient import causes, http_status
from speechfleet.contract.units import ModelSettings
from speechfleet.worker.models.base import Announce, LoadContext
from speechfleet.worker.models.runtime.model_files import check_folder, weight_files
from speechfleet.worker.residency.probes import uncounted

_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja")
_ANNOUNCE_SECONDS = 0.25


def fetch_model(settings: ModelSettings, context: LoadContext) -> Path:
    return model_folder(settings.model, settings.revision, context.announce)


def model_folder(model: str, revision: str | None, announce: Announce, *, has_tokenizer: bool = True) -> Path:
    """The folder with a model's files, downloaded if need be. A model on disk is found with no network call."""
    is_local = _is_folder(model)
    folder = Path(model) if is_local else _cached_folder(model, revision)
    try:
        if not is_local:
            with suppress(ValueError):
                check_folder(folder, has_tokenizer=has_tokenizer)
                return folder
            folder = _download(model, revision, announce)
        check_folder(folder, has_tokenizer=has_tokenizer)
    except ValueError as error:
        raise FleetError("load_failed", f"{model} can't be loaded: {error}") from None
    return folder


def _download(model: str, revision: str | None, announce: Announce) -> Path:
    """Download a model's files. Raises ValueError if its repository has no usable weights."""
    with _downloading(model, announce):
        from huggingface_hub import list_repo_files, snapshot_download

        files = [name for name in list_repo_files(model, revision=revision) if "/" not in name]
    weights = weight_files(files)
    with _downloading(model, announce) as reporter:
        fetch = partial(snapshot_download, model, revision=revision, tqdm_class=reporter)
        # The small files are downloaded first, so that complete weights in the cache imply a complete model.
        fetch(allow_patterns=[name for name in files if name.endswith(_SMALL_SUFFIXES)])
        return Path(fetch(allow_patterns=weights))


def model_file(model: str, name: str, revision: str | None, announce: Announce) -> Path:
    """The path of one file from a folder or repository, downloaded if need be."""
    if _is_folder(model):
        if not Path(model, name).is_file():
            raise FleetError("load_failed", f"{model} has no {Path(name).name} on this worker.")
        return Path(model, name)
    cached = _cached_folder(model, revision) / name
    if cached.is_file():
        return cached
    with _downloading(f"{model}/{name}", announce) as reporter:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, name, revision=revision, tqdm_class=reporter))


def onnx_file(model: str, announce: Announce) -> Path:
    """The ONNX graph in a folder or repository. Of several, the shortest name is taken as the unquantised one."""
    if _is_folder(model):
        names = [str(path.relative_to(model)) for path in Path(model).glob("**/*.onnx")]
    else:
        snapshots = _repository(model) / "snapshots"
        names = ["/".join(path.relative_to(snapshots).parts[1:]) for path in snapshots.glob("**/*.onnx")]
        if not names:
            with _downloading(model, announce):
                from huggingface_hub import list_repo_files

                names = [name for name in list_repo_files(model) if name.endswith(".onnx")]
    if not names:
        raise FleetError("load_failed", f"{model} has no .onnx file.")
    return model_file(model, min(names, key=lambda name: (len(name), name)), None, announce)


def cached_commit(model: str, revision: str | None) -> str | None:
    """The short hash of the commit that this worker has cached for a revision, or None for a local folder."""
    if Path(model).is_dir():
        return None
    return _commit(model, revision)[:12] or None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def _repository(model: str) -> Path:
    """A model's folder in the hub's cache, worked out here since huggingface_hub's lookup is slow to import."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")


def _commit(model: str, revision: str | None) -> str:
    ref = _repository(model) / "refs" / (revision or "main")
    return ref.read_text() if ref.is_file() else revision or ""


def _cached_folder(model: str, revision: str | None) -> Path:
    return _repository(model) / "snapshots" / _commit(model, revision)


def _is_folder(model: str) -> bool:
    if not Path(model).is_dir() and (Path(model).is_absolute() or model.count("/") > 1):
        raise FleetError("load_failed", f"The model's folder {model} does not exist on this worker.")
    return Path(model).is_dir()


@contextmanager
def _downloading(model: str, announce: Announce) -> Iterator[Any]:
    from tqdm.auto import tqdm

    activity = f"downloading {model}"

    class Reporter(tqdm):  # type: ignore[type-arg]
        """The hub reports progress only to a tqdm class, so this one draws nothing and calls `announce`."""

        announced = 0.0

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(disable=False, file=io.StringIO())
            super().__init__(*args, **options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.unit == "B" and self.total and time.monotonic() > Reporter.announced + _ANNOUNCE_SECONDS:
                Reporter.announced = time.monotonic()
                announce(activity, min(1.0, self.n / self.total))

    announce(activity, None)
    try:
        with uncounted():
            yield Reporter
    except Exception as error:
        raise FleetError("load_failed", f"{model} is not on this worker, and {_explain(error)}") from error
    finally:
        # Stop announcing, since a tqdm bar draws again when it is garbage-collected, which may be long after the load.
        Reporter.announced = math.inf


def _explain(error: Exception) -> str:
    """Why a download failed. The error's causes are checked too, since huggingface_hub wraps some HTTP errors."""
    from huggingface_hub.errors import GatedRepoError

    status = next(filter(None, map(http_status, causes(error))), None)
    token = "set HF_TOKEN on the worker to a read token from https://huggingface.co/settings/tokens."
    if status == 403 or any(isinstance(each, GatedRepoError) for each in causes(error)):
        return f"the hub refused it ({status}). If it is gated, accept its terms on its page, and {token}"
    # To a caller with no token, the hub answers 401 for a model that doesn't exist.
    if status in (401, 404):
        return f"the hub has no such model, revision or file ({status}). Check the name. If it is private, {token}"
    reason = str(error).strip().partition("\n")[0]
    return f"downloading it failed: {reason} Check the unit's `model`, and the network."
