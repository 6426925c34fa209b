-- Queues a failed or cancelled job's unfinished parts again. A worker that is still running one loses its lease.
-- ARGV:
--   id             the job
--   token          identifies this retry, so that a repeated call does nothing
--   upload         the URL of the job's copied input, or ''
--   wait_activity  the activity to show while part 0 waits for its former holder to stop, or '' if it need not wait
--   caller         the name of the key that asks, or ''
--   quotas_json    that key's quotas
-- Returns 'retried', or the state or the quota that prevents a retry, or nothing if there is no such job.
-- Uses: _clock, _indexes, _leases, _messages, _quotas, _record, _reserved, _results, _webhooks, _withdraw

local id, token, upload, wait_activity, caller, quotas_json = unpack(ARGV)
local record = K.record .. id
local fields = read_record(id)
if fields.retried == token then return 'retried' end
if fields.state ~= 'failed' and fields.state ~= 'cancelled' then return fields.state end
local quota = caller == fields.owner and reached_quota(caller, quotas_json)
if quota then return quota end
-- A cancelled function call may still be running. Its token is kept, and the retry starts once that lease ends.
local former = fields.state == 'cancelled' and wait_activity ~= '' and not fields.publisher and is_leased(id, 0)
  and (fields['part:0:token'] or fields['part:0:former'])
local former_until = redis.call('ZSCORE', K.leases, id .. '/0')
withdraw_parts(id, fields)
redis.call('DEL', K.revoked .. id)
move_to_outbox(id)
local attempt = string.format('%.6f', math.max(now(), (fields.attempt or fields.created) + 1e-3))
if forget_earlier_result(id, attempt) or fields.published then redis.call('HSET', record, 'published_before', 1) end
if fields.published == 'apart' then redis.call('ZADD', K.stale_results, now(), id) end
redis.call('HDEL', record, 'error', 'result', 'ended', 'published', 'publisher', 'tries')
redis.call('HSET', record, 'state', 'queued', 'queued_at', now(), 'retried', token, 'attempt', attempt)
for _, key in ipairs({K.record, K.log, K.parts}) do redis.call('PERSIST', key .. id) end
redis.call('ZREM', K.uploads, upload, fields.outputs or '')
local entry = index_entry(id, fields.unit, fields.created)
remove_from_index(fields.state, fields.owner, entry)
add_to_index('open', fields.owner, entry)
reserve_audio(fields.owner, fields.reserved)
for _, part in ipairs(parts_with(fields, 'tries')) do
  redis.call('HSET', record, part_field(part, 'tries'), 0, part_field(part, 'strikes'), 0)
  if not former then queue_part(id, part, 'last') end
end
if former then
  redis.call('HSET', record, 'part:0:former', former, 'activity', wait_activity)
  redis.call('ZADD', K.leases, former_until, id .. '/0')
end
return 'retried'
