"""Transcribe a recording, and classify its mood with the unit in sentiment.py.

python mood.py call.mp3

With no redis_url set, the script starts an embedded fleet, which stops when the script ends.
"""

import sys
from pathlib import Path

from speechfleet.client import Fleet

with Fleet(config=Path(__file__).with_name("speechfleet.toml")) as fleet:
    transcript = fleet.transcribe(sys.argv[1]).result()
    mood = fleet.call("sentiment", transcript.text).result().value
    print(f"{mood['label']} ({mood['score']:.0%}): {transcript.text}")
