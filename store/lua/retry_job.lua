-- Queues a failed or cancelled job's unfinished parts again. Whoever still runs one loses its lease.
-- Uses: _record, _wake
-- ARGV: job id, a token for this retry, the copied input or ''
-- Returns 'retried', or the state that is in the way, or nothing if there is no such job.
local id, record = ARGV[1], K.record .. ARGV[1]
local fields = read_record(id)
if fields.retried == ARGV[2] then return 'retried' end
if fields.state ~= 'failed' and fields.state ~= 'cancelled' then return fields.state end
recall(id, fields)
redis.call('HDEL', record, 'error', 'ended', 'published', 'publisher', 'tries')
redis.call('HSET', record, 'state', 'queued', 'queued_at', now(), 'retried', ARGV[2])
for _, key in ipairs({K.record, K.log, K.parts}) do redis.call('PERSIST', key .. id) end
redis.call('ZREM', K.uploads, ARGV[3])
local entry = entry_of(id, fields.unit, fields.created)
redis.call('ZREM', K.index .. fields.state, entry)
redis.call('ZADD', K.index .. 'open', 0, entry)
for _, part in ipairs(parts_with(fields, 'tries')) do
  redis.call('HSET', record, 'part:' .. part .. ':tries', 0, 'part:' .. part .. ':strikes', 0)
  wake(id, part, 'last')
end
return 'retried'
