"""Transcribe a folder's recordings in parallel and summarise them together, with only Celery installed.

    pip install "celery[redis]"
    python folder_digest.py redis://host:6379/0 /shared/calls

The folder must lie in the workers' input_roots. The chord's body reads all the transcripts as one text.
"""

import sys
from pathlib import Path

from celery import Celery, chord

url, folder = sys.argv[1:]
app = Celery(broker=url, backend=url)
paths = sorted(path for path in Path(folder).resolve().iterdir() if path.suffix in (".flac", ".mp3", ".wav"))
if not paths:
    sys.exit(f"{folder} has no FLAC, MP3 or WAV file.")
instruction = "Each paragraph is one call. Say what the calls were about."

digest = chord(
    [
        app.signature("speechfleet.transcribe", kwargs={"audio": str(path)}, queue="unit.asr.low")
        for path in paths
    ],
    app.signature("speechfleet.generate", kwargs={"system": instruction}, queue="unit.llm.low"),
)()
for path, transcript in zip(paths, digest.parent.get(), strict=True):
    print(f"{path.name}: {transcript['text']}")
print("Digest:", digest.get()["text"])
