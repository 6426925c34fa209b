-- Closes a part of a long job. The one that completes the job keeps its lease, to build and commit the outcome.
-- Uses: _record, _messages
-- ARGV: the lease, 'middle', 'last' or 'beyond' the recording's end, its pieces, the time spent as JSON,
--       its seconds of the device
-- Returns the number of parts once all are finished, and 0 until then. Or it refuses: 'ended', 'lost', 'behind' if
-- Redis lacks some pieces, or 'changed' if the parts disagree on where the recording ends.
local lease, place = cjson.decode(ARGV[1]), ARGV[2]
local id, record = lease.job_id, K.record .. lease.job_id
if has_ended(id) then return 'ended' end
if not has_lease(lease) then return 'lost' end

local function is_finished(part)
  return redis.call('HEXISTS', K.parts .. id, 'finished:' .. part) == 1
end

local pieces, last, opened = unpack(redis.call('HMGET', record, field_of(lease, 'pieces'), 'last', 'parts'))
if tonumber(pieces or 0) < tonumber(ARGV[3]) then return 'behind' end
last = tonumber(last)
if last then
  if place ~= (lease.part < last and 'middle' or lease.part == last and 'last' or 'beyond') then return 'changed' end
elseif place == 'beyond' and is_finished(lease.part - 1) then
  return 'changed'
elseif place == 'last' then
  for part = lease.part + 1, opened - 1 do
    if is_finished(part) then return 'changed' end
  end
end

if place == 'last' then redis.call('HSET', record, 'last', lease.part) end
if place ~= 'beyond' and redis.call('HSETNX', K.parts .. id, 'finished:' .. lease.part, 1) == 1 then
  redis.call('HINCRBY', record, 'finished', 1)
  redis.call('XADD', K.log .. id, '*', 'part', lease.part, 'finished', 1)
end
local fields = read_record(id)
if place ~= 'beyond' and fields.last and tonumber(fields.finished) > tonumber(fields.last) then
  return fields.last + 1
end
add_costs(id, fields.unit, fields.spent, ARGV[4], ARGV[5])
redis.call('HSET', record, 'tries', math.max(fields.tries or 0, fields[field_of(lease, 'tries')]))
drop_lease(lease)
redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
for _, field in ipairs({'tries', 'strikes', 'pieces', 'share', 'sent', 'former'}) do
  redis.call('HDEL', record, field_of(lease, field))
end
-- Some part of an open job is always leased or queued, or recovery would not know of the job.
local following = lease.part + 1
if place == 'middle' and not fields['part:' .. following .. ':tries'] and not is_finished(following) then
  redis.call('HSET', record, 'parts', math.max(opened, following + 1), 'part:' .. following .. ':tries', 0)
  queue_part(id, following, 'first')
end
note_if_waiting(id)
return 0
