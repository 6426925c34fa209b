"""The stated limits on what a job may hold."""

from speechfleet.contract.errors import FleetError

MAX_AUDIO_BYTES = 5 * 10**9
MAX_AUDIO_SECONDS = 24 * 3600
#: A recording is split into parts of about this length. Changing it would break the half-done jobs saved in Redis.
PART_SECONDS = 60
MAX_TEXT_CHARACTERS = 1_000_000
MIN_SPEED, MAX_SPEED = 0.25, 4
MAX_MARKUP_DEPTH = 50
MAX_BREAK_SECONDS, MAX_ALL_BREAKS_SECONDS = 60, 7_200
MAX_SCRIPT_VOICES = 50
MAX_PRONUNCIATIONS, MAX_READING_CHARACTERS = 1_000, 200
MAX_VOICE_NAME_CHARACTERS = 100
MAX_REFERENCE_BYTES = 50 * 10**6
MIN_REFERENCE_SECONDS, MAX_REFERENCE_SECONDS = 2, 60
MIN_REFERENCE_SPEECH_SECONDS = 1
MAX_SPEAKERS = 100
MAX_NAMED_VOICES = 1_000
MAX_CHANNELS = 8
MAX_TRACKS = 100
MAX_STEPS = 8
MAX_STEPS_BYTES = 2**20
MAX_PAYLOAD_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 200
MAX_METADATA_BYTES = 16 * 2**10
MAX_PROMPT_CHARACTERS = 10_000
MAX_PRECEDING_CHARACTERS = 1_000
MAX_NEW_TOKENS = 100_000
MAX_GATEWAY_PROCESSES = 64
MAX_MESSAGES = 10_000
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 200
MAX_SCHEMA_BYTES = 64 * 2**10
#: The most that the depths of a JSON Schema's `$ref`s may add up to.
MAX_SCHEMA_REFERENCE_LEVELS = 500
MAX_KEYWORDS = 1_000
MAX_KEYWORD_CHARACTERS = 200
MAX_EDIT_ENTRIES, MAX_PHRASE_CHARACTERS, MAX_SEGMENT_CHARACTERS = 10_000, 200, 2_000
MAX_EDITED_CHARACTERS = 5_000_000
MAX_KEY_CHARACTERS = 1_000
MAX_JOB_ID_CHARACTERS = 1_000
MAX_LISTED_JOBS = 10_000
MAX_POLLED_JOBS = 128
MAX_WAIT_SECONDS = 3_600
MAX_JOB_REFERENCES = 20
MAX_IN_FLIGHT = 10_000
MAX_SETTINGS_BYTES = MAX_KEYWORDS_FILE_BYTES = 2**20
#: A payload's file may be larger than its compact JSON, since it may be indented or in UTF-16.
MAX_PAYLOAD_FILE_BYTES = 4 * MAX_PAYLOAD_BYTES
MAX_TABLE_COLUMNS = 2_000
MAX_TRANSCRIPT_FILE_BYTES = 128 * 2**20
MAX_HOLD_SECONDS = 365 * 86_400


def check_audio_bytes(size: int, name: str) -> None:
    if size > MAX_AUDIO_BYTES:
        raise FleetError("too_large", f"{name} is over the limit of 5 GB. Split it, or compress it.")


def check_audio_seconds(seconds: float, name: str) -> None:
    if seconds > MAX_AUDIO_SECONDS:
        raise FleetError("too_large", f"{name} is over the limit of 24 hours. Split it.")


def check_reference_bytes(size: int, name: str) -> None:
    if size > MAX_REFERENCE_BYTES:
        raise FleetError(
            "too_large", f"{name} is over a reference's limit of 50 MB. Cut a short piece from it."
        )
