import pytest

from speechfleet.store.jobs.spec import JobSpec


@pytest.mark.parametrize(
    ("fields", "redacts"),
    [
        ({"redact": "all"}, True),
        ({"then": [{"task": "transcribe", "redact": ["card"]}]}, True),
        ({"then": {"task": "transcribe", "redact": "misspelt"}}, True),
        ({"audio": "/calls/to-redact.wav", "redact": [], "then": 7}, False),
    ],
)
def test_job_redacts_if_it_or_a_step_asks(fields, redacts):
    spec = JobSpec(task="speechfleet.transcribe", unit="asr", priority="normal", fields=fields)
    assert spec.redacts == redacts
