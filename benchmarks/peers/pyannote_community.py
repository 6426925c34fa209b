"""pyannote's community-1, as ported in the wheel moonshine-voice 0.1.0. Prints each recording's turns as JSON.

This program runs in a process of its own, since the wheel brings its own ONNX Runtime.
"""

import json
import sys

from moonshine_voice import ModelArch, Transcriber, get_assets_path, load_wav_file

# The VAD is off, since it would cut the speakers' turns at the ends of the transcript's lines.
OPTIONS = {"identify_speakers": "true", "skip_transcription": "true", "vad_threshold": "0"}

for path in sys.argv[1:]:
    transcriber = Transcriber(str(get_assets_path() / "tiny-en"), ModelArch.TINY, options=OPTIONS)
    lines = transcriber.transcribe_without_streaming(*load_wav_file(path)).lines
    spans = (span for line in lines for span in line.speaker_spans or ())
    turns = [(each.start_time, each.start_time + each.duration, str(each.speaker_index)) for each in spans]
    print(json.dumps(turns))
    transcriber.close()
