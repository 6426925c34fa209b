"""Transcribe a recording, summarise it, and speak the summary, as one Celery chain.

    python spoken_summary.py redis://host:6379/0 /shared/call.mp3

The recording must lie in the workers' input_roots. Each task reads the previous task's text.
"""

import sys

from celery import Celery, chain

url, audio = sys.argv[1:]
app = Celery(broker=url, backend=url)
instruction = "Summarise this transcript in one sentence."

spoken = chain(
    app.signature("speechfleet.transcribe", kwargs={"audio": audio}, queue="unit.asr"),
    app.signature("speechfleet.generate", kwargs={"system": instruction}, queue="unit.llm"),
    app.signature("speechfleet.speak", kwargs={"format": "mp3"}, queue="unit.tts"),
)()
speech = spoken.get()
print("Transcript:", spoken.parent.parent.get()["text"])
print("Summary:", spoken.parent.get()["text"])
print("Speech:", speech["audio"])
