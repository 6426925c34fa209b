-- Closes one part of a long job. The part that completes the job keeps its lease, to build and commit the outcome.
-- ARGV:
--   lease_json      the lease
--   place           where the part lies in the input: 'middle', 'last', or 'beyond' its end
--   piece_count     how many pieces the part has saved
--   spent           the part's timings as JSON, or ''
--   device_seconds  the part's device time, or ''
-- Returns the number of parts once all are finished, and 0 until then. It refuses with 'ended', 'lost', 'behind' if
-- Redis lacks some pieces, or 'changed' if the parts disagree on where the recording ends.
-- Uses: _costs, _leases, _messages, _record, _state

local lease_json, place, piece_count, spent, device_seconds = unpack(ARGV)
local lease = cjson.decode(lease_json)
local id = lease.job_id
local record = K.record .. lease.job_id
if has_ended(id) then return 'ended' end
if not has_lease(lease) then return 'lost' end

local function is_finished(part)
  return redis.call('HEXISTS', K.parts .. id, 'finished:' .. part) == 1
end

local pieces, last, opened = unpack(redis.call('HMGET', record, part_field(lease.part, 'pieces'), 'last', 'parts'))
if tonumber(pieces or 0) < tonumber(piece_count) then return 'behind' end
last = tonumber(last)
if last then
  local expected_place = 'beyond'
  if lease.part < last then expected_place = 'middle' end
  if lease.part == last then expected_place = 'last' end
  if place ~= expected_place then return 'changed' end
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
add_costs(id, fields.unit, fields.spent, spent, device_seconds)
redis.call('HSET', record, 'tries', math.max(fields.tries or 0, fields[part_field(lease.part, 'tries')]))
drop_lease(lease)
redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
redis.call('HDEL', record, part_field(lease.part, 'tries'), part_field(lease.part, 'strikes'),
  part_field(lease.part, 'pieces'), part_field(lease.part, 'share'), part_field(lease.part, 'sent'),
  part_field(lease.part, 'former'))
-- Queue the next part if it isn't open yet. Recovery only sees jobs that have a leased or queued part.
local following = lease.part + 1
if place == 'middle' and not fields[part_field(following, 'tries')] and not is_finished(following) then
  redis.call('HSET', record, 'parts', math.max(opened, following + 1), part_field(following, 'tries'), 0)
  queue_part(id, following, 'first')
end
mark_queued_if_unleased(id)
return 0
