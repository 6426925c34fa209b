"""Every field of a job's record, with its meaning and who writes it.

A record is a Redis hash, so every value is text, and a field is absent until it is first written. Times are seconds
since 1970 on Redis's clock. The names are a stored format, and can't change.

To add a field, declare it here, write it from a script or from `new_record`, and read it through `Record`.
tests/store/jobs/test_fields.py checks this table against the Lua and the Python. An option of a request needs no field:
it is kept in the job's spec.
"""

from typing import NamedTuple

#: The one writer that is not Lua: the function in records.py, whose fields `_begin_job` stores.
NEW_RECORD = "new_record"


class RecordField(NamedTuple):
    meaning: str
    #: The Lua files that set the field, without `.lua`, or `NEW_RECORD`. Others may delete it.
    writers: tuple[str, ...]


def _field(meaning: str, *writers: str) -> RecordField:
    return RecordField(meaning, writers)


#: In a name, N stands for a part's number, and UNIT and MODEL for their names.
RECORD_FIELDS = {
    # What was asked for
    "format": _field("The record's version, `keys.FORMAT`.", "_begin_job"),
    "task": _field("The Celery task that was sent.", "_begin_job"),
    "priority": _field("high, normal or low.", "_begin_job"),
    "order": _field("The job's `JobSpec`, as JSON.", NEW_RECORD),
    "message": _field("In place of `order`, the message of a bare producer's job that became a rider.", "take_riders"),
    "sent_to": _field("With `message`, the unit whose queue held it.", "take_riders"),
    "owner": _field("The name of the key that sent the job.", NEW_RECORD),
    "webhook": _field("Set if the job's end owes a webhook: the receiver's host, or 1.", NEW_RECORD),
    "unmetered": _field("1 if only the job's device time counts as usage.", NEW_RECORD),
    "reserved": _field("The audio seconds that the job reserves of its key's daily quota while open.", NEW_RECORD),
    "outputs": _field("The URL of the job's folder in storage.", NEW_RECORD, "assign_outputs", "delete_late_outputs"),
    # Where the job stands
    "state": _field(
        "queued, running, succeeded, failed or cancelled.",
        "_begin_job", "_claim", "_end_job", "_record", "advance_job", "renew_leases", "retry_job",
    ),
    "unit": _field("The unit whose queues the job is in now.", "_begin_job", "_record"),
    "worker": _field("The name of the worker that last claimed a part.", "_claim"),
    "progress": _field("The fraction of the job that is done.", "_end_job", "advance_job", "report_progress"),
    "activity": _field(
        "What the job is doing or waiting for, or empty.",
        "_claim", "_end_job", "announce_activity", "put_back", "retry_job",
    ),
    "activity_progress": _field(
        "The fraction of that activity that is done, or empty.", "_claim", "_end_job", "announce_activity", "put_back"
    ),
    "tries": _field("The highest number of tries that any closed part took.", "advance_job", "finish_part"),
    "model UNIT MODEL": _field("1 for each model that has saved outputs of the job.", "report_progress"),
    # Times and costs
    "created": _field("When the job was accepted.", "_begin_job"),
    "started": _field("When a worker first claimed the job.", "_claim"),
    "ended": _field("When the job got its outcome.", "_end_job"),
    "queued_at": _field(
        "When the job's current wait in a queue began, or empty.",
        "_begin_job", "_claim", "_end_job", "_record", "advance_job", "renew_leases", "retry_job",
    ),
    "queue_seconds": _field("The sum of the job's finished waits in queues.", "_claim", "_end_job"),
    "admission_seconds": _field("How long the producer waited for admission.", "admit_jobs"),
    "delays": _field("JSON: the seconds of queueing that were due to a load or a start, by cause.", "_claim"),
    "spent": _field("JSON: the sum of the parts' `Timings`.", "_costs"),
    "device_seconds": _field("The device time that the job has used on its current unit.", "_costs"),
    "used": _field("JSON: the usage of the saved outputs, which is charged if the job is stopped.", "report_progress"),
    "counted": _field("JSON: the usage that is charged already, so that a retry adds only the rest.", "_usage"),
    # A long job's parts
    "seconds": _field("The recording's length, as the first part measured it.", "plan_parts"),
    "expected": _field("The number of parts that the job should have.", "agree_seam", "plan_parts"),
    "parts": _field("The number of parts opened so far.", "_begin_job", "_claim", "advance_job", "finish_part"),
    "finished": _field("The number of parts that are finished.", "finish_part"),
    "last": _field("The number of the last part, once that part is finished.", "finish_part"),
    "invitation": _field("The tag of the message that invites an idle worker to take the next part.", "_messages"),
    "turn_of": _field("The key that last had a turn between this job's parts.", "claim_next_parts"),
    # One part
    "part:N:tries": _field(
        "How often the part was claimed, less refunds. A part is open for as long as this field exists.",
        "_begin_job", "_claim", "advance_job", "finish_part", "put_back", "retry_job",
    ),
    "part:N:token": _field("The fencing token of the part's lease.", "_claim"),
    "part:N:sent": _field("The delivery tag of the part's queued message.", "_messages"),
    "part:N:strikes": _field("How often the part was put back for a transient fault.", "put_back", "retry_job"),
    "part:N:pieces": _field("The number of pieces whose values are saved.", "report_progress"),
    "part:N:share": _field("The fraction of the whole job that the part has done.", "report_progress"),
    "part:N:committed": _field("The token of the last commit, so that a repeat is not charged twice.", "commit_jobs"),
    "part:N:former": _field("The token of a cancelled call that still runs, which the retry waits for.", "retry_job"),
    # A job that needs several units
    "advanced": _field("Set once the diarizer is done with the transcript that is being made.", "advance_job"),
    "transcribed": _field("Set once the recogniser is done with it too, if it needs the `pii` unit.", "advance_job"),
    "moved_by": _field("The token of the last move to another unit, so that a repeat does nothing.", "advance_job"),
    "step": _field("The number of the step of `then` that the job has reached, from 1.", "advance_job"),
    "step_task": _field("The task of that step.", "advance_job"),
    "speaks": _field("1 if the job makes speech or redacted audio, whose file outlives its end.", "assign_outputs"),
    # The outcome
    "result": _field("JSON: the result, or the finished ones if a step failed.", "_end_job", "edit_job"),
    "error": _field("JSON: the `JobError` of a job that failed or was cancelled.", "_end_job"),
    "publisher": _field("The number of the part that publishes the outcome to Celery.", "_publishing"),
    "published": _field("Once published, where Celery's result is: `here`, or `apart` at `result_url`.", "_publishing"),
    "webhook_tries": _field("The number of failed deliveries, in the record's copy in the outbox.", "postpone_webhook"),
    # Edits
    "edited": _field("The time of the last edit, which is the fencing token for Celery's result.", "edit_job"),
    "edit_nonces": _field("The last edits' nonces, so that a repeat does nothing, and a race is seen.", "edit_job"),
    # Retries
    "retried": _field("The token of the last retry, so that a repeat does nothing.", "retry_job"),
    "attempt": _field("The time of the last retry, which is the fencing token for Celery's result.", "retry_job"),
    "published_before": _field("1 if an earlier attempt's outcome was published.", "retry_job"),
}  # fmt: skip
