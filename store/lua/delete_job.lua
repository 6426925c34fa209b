-- Erases a job in any state. Whoever runs it loses its lease.
-- Uses: _record, _messages, _webhooks
-- ARGV: job id, the copied input or '', the error of a cancelled job
local id = ARGV[1]
-- Whoever waits for the webhook must learn that the job will not end in any other way.
if redis.call('HEXISTS', K.record .. id, 'webhook') == 1 then end_job(id, 'cancelled', ARGV[3]) end
local fields = read_record(id)
if not fields.state then return end
if is_open(fields.state) then count_job(id) end
move_to_outbox(id)
withdraw_parts(id, fields)
remove_from_index(is_open(fields.state) and 'open' or fields.state, fields.owner, entry_of(id, fields.unit, fields.created))
remove_from_index('ids', fields.owner, id)
redis.call('DEL', K.record .. id, K.log .. id, K.parts .. id, K.result .. id, K.attempt .. id)
-- Workers see to what the caller can't reach.
if ARGV[2] ~= '' then redis.call('ZADD', K.uploads, now(), ARGV[2]) end
if fields.outputs then redis.call('ZADD', K.uploads, now(), fields.outputs) end
if fields.published == 'apart' then redis.call('ZADD', K.stale_results, now(), id) end
wake_first_producer()
