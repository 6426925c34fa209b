-- Queues a failed or cancelled job's unfinished parts again. Whoever still runs one loses its lease.
-- Uses: _record, _messages, _results, _webhooks, _quotas
-- ARGV: job id, a token for this retry, the copied input or '', what to show while a part waits for its former
--       holder to stop, or '' if it need not, the caller's name or '', its quotas
-- Returns 'retried', or the state or the quota that is in the way, or nothing if there is no such job.
local id, record = ARGV[1], K.record .. ARGV[1]
local fields = read_record(id)
if fields.retried == ARGV[2] then return 'retried' end
if fields.state ~= 'failed' and fields.state ~= 'cancelled' then return fields.state end
local quota = ARGV[5] == fields.owner and reached_quota(ARGV[5], ARGV[6])
if quota then return quota end
local former = fields.state == 'cancelled' and ARGV[4] ~= '' and not fields.publisher and is_leased(id, 0)
  and (fields['part:0:token'] or fields['part:0:former'])
local former_until = redis.call('ZSCORE', K.leases, id .. '/0')
withdraw_parts(id, fields)
redis.call('DEL', K.revoked .. id)
move_to_outbox(id)
local attempt = string.format('%.6f', math.max(now(), (fields.attempt or fields.created) + 1e-3))
if forget_earlier_result(id, attempt) or fields.published then redis.call('HSET', record, 'published_before', 1) end
if fields.published == 'apart' then redis.call('ZADD', K.stale_results, now(), id) end
redis.call('HDEL', record, 'error', 'ended', 'published', 'publisher', 'tries')
redis.call('HSET', record, 'state', 'queued', 'queued_at', now(), 'retried', ARGV[2], 'attempt', attempt)
for _, key in ipairs({K.record, K.log, K.parts}) do redis.call('PERSIST', key .. id) end
redis.call('ZREM', K.uploads, ARGV[3], fields.outputs or '')
local entry = entry_of(id, fields.unit, fields.created)
remove_from_index(fields.state, fields.owner, entry)
add_to_index('open', fields.owner, entry)
for _, part in ipairs(parts_with(fields, 'tries')) do
  redis.call('HSET', record, 'part:' .. part .. ':tries', 0, 'part:' .. part .. ':strikes', 0)
  if not former then queue_part(id, part, 'last') end
end
if former then
  redis.call('HSET', record, 'part:0:former', former, 'activity', ARGV[4])
  redis.call('ZADD', K.leases, former_until, id .. '/0')
end
return 'retried'
