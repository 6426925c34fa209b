"""Microsoft's Presidio with spaCy's en_core_web_lg. Reads a JSON list of texts, and prints the spans found in each.

This program runs in an environment of its own, which has presidio-analyzer and the model.
"""

import json
import sys
import time

from presidio_analyzer import AnalyzerEngine

# DATE_TIME is left out. It would find birth dates, but also every weekday and appointment.
ENTITIES = ["PERSON", "LOCATION"]

analyzer = AnalyzerEngine()
texts = json.load(sys.stdin)
began = time.process_time()
spans = [[(each.start, each.end) for each in analyzer.analyze(text, "en", ENTITIES)] for text in texts]
print(json.dumps({"spans": spans, "cpu_seconds": time.process_time() - began}))
