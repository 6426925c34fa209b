"""`edit`: correcting saved transcripts, and writing the files that were made from them again."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speechfleet.client.batch.corrections import Corrections
from speechfleet.client.batch.database import DATABASE_NAME, BatchDatabase, open_database
from speechfleet.client.batch.layouts import TRANSCRIPT_FORMATS, LayoutFinder, layout_with_digest
from speechfleet.client.batch.naming import stem_key
from speechfleet.client.batch.saved import (
    BatchOutput,
    SavedResult,
    UnusableResultError,
    batch_outputs,
    json_files_by_folder,
)
from speechfleet.client.batch.writing import json_text, write_text
from speechfleet.client.batch.written import REDACTED_AUDIO_EXTENSION, WrittenFile
from speechfleet.contract.edits import Counts, Edit, apply_edit
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_TRANSCRIPT_FILE_BYTES
from speechfleet.contract.results import Transcript
from speechfleet.host.text_files import read_text

logger = logging.getLogger(__name__)

#: An indented JSON file has a line end this soon after its opening brace, in any encoding.
_JSON_START_BYTES = 16


@dataclass
class EditReport:
    counts: Counts = field(default_factory=Counts)
    #: The transcripts that were read, and those of them that changed.
    transcripts: int = 0
    corrected: int = 0
    files_written: int = 0
    #: The transcripts and batches that couldn't be corrected. Each is logged.
    failed: int = 0


def edit_saved(paths: Sequence[Path], edit: Edit) -> EditReport:
    """Correct each JSON file, and each folder's transcripts. One that fails doesn't stop the others."""
    targets = list(map(_check_target, paths))
    editor = _Editor(edit)
    for folder, parts in _batches_of(targets).items():
        editor.edit_batch(folder, parts)
    for target in targets:
        editor.edit_other_files(target)
    if not (editor.report.transcripts or editor.report.failed):
        raise FleetError(
            "invalid_request",
            f"{', '.join(map(str, paths[:3]))} has no transcript. Give a batch's folder, "
            "or transcripts as `--format json` writes them.",
        )
    return editor.report


def _check_target(path: Path) -> Path:
    if not (path.is_dir() or path.is_file()):
        raise FleetError("invalid_request", f"Can't read {path}: there is no such file or folder.")
    if path.is_file() and path.suffix in TRANSCRIPT_FORMATS:
        raise FleetError(
            "invalid_request", f"{path} is made from a transcript. Give its JSON file, or its folder."
        )
    return path.resolve()


def _batches_of(targets: Sequence[Path]) -> dict[Path, list[Path]]:
    """The folder of each batch that lies above or below a target, with the parts of it that are to be corrected."""
    batches = defaultdict(list)
    for target in targets:
        above = [(folder, target) for folder in target.parents]
        below = [(folder, folder) for folder, _ in json_files_by_folder(target)]
        for folder, part in [*above, *below]:
            if os.path.lexists(f"{folder}/{DATABASE_NAME}"):
                batches[folder].append(part)
    return batches


def _outputs_in(database: BatchDatabase, folder: Path, part: Path) -> Iterator[BatchOutput]:
    """The batch's rows whose files are in a folder, or the one that has a JSON file."""
    if part == folder:
        return batch_outputs(database, folder)
    key = stem_key(str(part.relative_to(folder)))
    if part.is_dir():
        found = batch_outputs(database, folder, key + b"/", key + b"/\xff")
    else:
        found = batch_outputs(database, folder, key.removesuffix(b".json"), key.removesuffix(b".json"))
    # Keys ignore case, and this file system may not.
    return (each for each in found if _owns(each, part))


def _owns(output: BatchOutput, part: Path) -> bool:
    path = output.folder / f"{output.stem}.json"
    if part.is_dir():
        return any(part.samefile(parent) for parent in path.parents)
    return ".json" in output.files and path.exists() and part.samefile(path)


class _Editor:
    """Saves each transcript after the files that are made from it, so that a stopped command can be repeated."""

    def __init__(self, edit: Edit) -> None:
        self.report = EditReport()
        self._edit = edit
        self._layouts = LayoutFinder()
        #: Targets may overlap, and no transcript may be corrected twice: that would undo a swap of two names.
        self._seen: set[str] = set()
        #: The batches whose state couldn't be opened. Their files are left alone.
        self._closed_folders: list[Path] = []

    def edit_batch(self, folder: Path, parts: Sequence[Path]) -> None:
        try:
            with open_database(folder) as database:
                for part in parts:
                    for output in _outputs_in(database, folder, part):
                        with self._going_on_after_errors(f"{folder}/{output.stem}"):
                            self._edit_output(output)
        except FleetError as error:
            logger.error("%s", error.message)
            self.report.failed += 1
            self._closed_folders.append(folder)

    def edit_other_files(self, target: Path) -> None:
        """Correct the JSON files that belong to no batch."""
        in_folders = (parent / name for parent, names in json_files_by_folder(target) for name in names)
        for path in in_folders if target.is_dir() else [target]:
            if not any(map(path.is_relative_to, self._closed_folders)) and self._is_new(str(path)):
                with self._going_on_after_errors(str(path)):
                    self._edit_file(path, is_named=path == target)

    def _edit_output(self, output: BatchOutput) -> None:
        stem = f"{output.folder}/{output.stem}"
        if not self._is_new(f"{stem}.json" if ".json" in output.files else stem):
            return
        old = output.read()
        if not (old and isinstance(old.result, Transcript)) or _is_speech_or_turns(output):
            return
        new = self._corrected(old.result)
        if new is None:
            return
        saved = _with_transcript(old, new)
        with output.database.single_commit():
            for extension in TRANSCRIPT_FORMATS:
                self._render_output(output, extension, old.result, new)
            if output.files.get(".json"):
                self._write_output(output, ".json", _json_like(f"{stem}.json", saved))
            Corrections(output.database, output.folder).save(output.key, saved, old.result)
        self.report.corrected += 1
        for extension, is_current in output.files.items():
            if not is_current:
                logger.warning("%s is stale, so it is not corrected.", stem + extension)

    def _render_output(self, output: BatchOutput, extension: str, old: Transcript, new: Transcript) -> None:
        if output.files.get(extension) is False:
            return
        path = f"{output.folder}/{output.stem}{extension}"
        format = TRANSCRIPT_FORMATS[extension]
        written = output.written[extension] if extension in output.files else None
        if (
            written
            and not written.is_edited(path)
            and (layout := layout_with_digest(written.render_digest, format))
        ):
            self._write_output(output, extension, layout.render(new, format))
        else:
            self._render_unrecorded(path, format, old, new)

    def _write_output(self, output: BatchOutput, extension: str, text: str) -> None:
        size, checksum = self._write(f"{output.folder}/{output.stem}{extension}", text)
        written = WrittenFile(output.written[extension].render_digest, size, checksum)
        output.database.record_written(output.key, {extension: written})

    def _edit_file(self, path: Path, *, is_named: bool) -> None:
        old = SavedResult.read(path)
        if not isinstance(old.result, Transcript):
            if is_named:
                raise UnusableResultError(
                    "it is not a transcript, as `--format json` writes it for one input"
                )
            return
        new = self._corrected(old.result)
        if new is None:
            return
        for extension, format in TRANSCRIPT_FORMATS.items():
            self._render_unrecorded(str(path.with_suffix(extension)), format, old.result, new)
        self._write(str(path), _json_like(str(path), _with_transcript(old, new)))
        self.report.corrected += 1

    def _render_unrecorded(self, path: str, format: str, old: Transcript, new: Transcript) -> None:
        """Write a file again if it exists, unless it has anything that the transcript doesn't give."""
        if not os.path.isfile(path):  # noqa: PTH113  (faster than pathlib)
            return
        layout = None
        with suppress(OSError, ValueError), Path(path).open("rb") as file:
            layout = self._layouts.find(read_text(file, MAX_TRANSCRIPT_FILE_BYTES), format, old, new)
        if layout:
            self._write(path, layout.render(new, format))
        else:
            logger.warning("%s seems to be edited by hand, so it is kept without these corrections.", path)

    def _corrected(self, transcript: Transcript) -> Transcript | None:
        """None if the edit changes nothing."""
        edited = apply_edit(transcript, self._edit)
        self.report.transcripts += 1
        self.report.counts.replace.update(edited.counts.replace)
        self.report.counts.speakers.update(edited.counts.speakers)
        if edited.transcript == transcript:
            return None
        return edited.transcript

    def _write(self, path: str, text: str) -> tuple[int, int]:
        written = write_text(path, text, is_only_writer=False)
        self.report.files_written += 1
        return written

    def _is_new(self, path: str) -> bool:
        real_path = os.path.realpath(path)
        is_new = real_path not in self._seen
        self._seen.add(real_path)
        return is_new

    @contextmanager
    def _going_on_after_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except (UnusableResultError, FleetError) as error:
            logger.error("%s is not corrected: %s.", name, str(getattr(error, "message", error)).rstrip("."))
            self.report.failed += 1


def _is_speech_or_turns(output: BatchOutput) -> bool:
    """Where an earlier release kept only a result's segments, the row's files tell what kind of result it was."""
    return ".json" not in output.written and not output.written.keys() <= {
        *TRANSCRIPT_FORMATS,
        REDACTED_AUDIO_EXTENSION,
    }


def _with_transcript(saved: SavedResult, transcript: Transcript) -> SavedResult:
    old, new = (each.model_dump(mode="json") for each in (saved.result, transcript))
    return SavedResult(transcript, _with_changes(saved.fields, old, new))


def _with_changes(saved: Any, old: Any, new: Any) -> Any:
    """The saved JSON, with the changes from `old` to `new`. Those two lack the fields that the models don't know."""
    if old == new:
        return saved
    if all(isinstance(each, dict) for each in (saved, old, new)):
        changed = (name for name in new if name not in old or new[name] != old[name])
        return saved | {name: _with_changes(saved.get(name), old.get(name), new[name]) for name in changed}
    if not all(isinstance(each, list) for each in (saved, old, new)):
        return new
    if len(old) == len(new):
        return list(map(_with_changes, saved, old, new))
    # Segments or words have been joined, split or deleted. Those that remain start when they did.
    by_start = {each.get("start"): (fields, each) for fields, each in zip(saved, old, strict=True)}
    return [_with_changes(*by_start.get(each.get("start"), (None, None)), each) for each in new]


def _json_like(path: str, saved: SavedResult) -> str:
    """The result as JSON, indented if the file is."""
    with suppress(OSError), Path(path).open("rb") as file:
        if b"\n" in file.read(_JSON_START_BYTES):
            return json.dumps(saved.fields, ensure_ascii=False, indent=2) + "\n"
    return json_text(saved.fields)
