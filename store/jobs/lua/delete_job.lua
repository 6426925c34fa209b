-- Erases a job in any state. A worker that is running it loses its lease.
-- ARGV:
--   id          the job
--   upload      the URL of the job's copied input, or ''
--   error_json  the error to send to the webhook of a job that is still open
-- Returns nothing.
-- Uses: _admission, _clock, _end_job, _indexes, _record, _reserved, _state, _usage, _webhooks, _withdraw

local id, upload, error_json = unpack(ARGV)
-- An open job with a webhook is cancelled first, or its receiver would wait for ever.
if redis.call('HEXISTS', K.record .. id, 'webhook') == 1 then end_job(id, 'cancelled', error_json) end
local fields = read_record(id)
if not fields.state then return end
if is_open(fields.state) then count_usage(id) end
move_to_outbox(id)
withdraw_parts(id, fields)
local index = is_open(fields.state) and 'open' or fields.state
remove_from_index(index, fields.owner, index_entry(id, fields.unit, fields.created))
if is_open(fields.state) then release_audio(fields.owner, fields.reserved) end
remove_from_index('ids', fields.owner, id)
redis.call('DEL', K.record .. id, K.log .. id, K.parts .. id, K.result .. id, K.attempt .. id)
-- Workers delete the files and the Celery result, since the caller may not be able to reach them.
if upload ~= '' then redis.call('ZADD', K.uploads, now(), upload) end
if fields.outputs then redis.call('ZADD', K.uploads, now(), fields.outputs) end
if fields.published == 'apart' then redis.call('ZADD', K.stale_results, now(), id) end
wake_first_producer()
