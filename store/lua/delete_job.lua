-- Erases a job in any state. Whoever runs it loses its lease.
-- Uses: _record, _messages
-- ARGV: job id, the copied input or ''
local id = ARGV[1]
local fields = read_record(id)
if not fields.state then return end
withdraw_parts(id, fields)
redis.call('ZREM', K.index .. (is_open(fields.state) and 'open' or fields.state), entry_of(id, fields.unit, fields.created))
redis.call('DEL', K.record .. id, K.log .. id, K.parts .. id)
-- Workers see to what the caller can't reach.
if ARGV[2] ~= '' then redis.call('ZADD', K.uploads, now(), ARGV[2]) end
if fields.outputs then redis.call('ZADD', K.uploads, now(), fields.outputs) end
if fields.published == 'apart' then redis.call('ZADD', K.deleted_results, now(), id) end
wake_first_producer()
