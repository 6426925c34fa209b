-- Ends jobs, each unless it has ended or its lease is lost.
-- Uses: _record
-- ARGV: for each job its lease, its state, the outcome as JSON, the time spent as JSON or '', its seconds of the device
--       or '', its usage as JSON, and the segments that its log still lacks or ''
-- Returns for each: 'committed', 'had ended', 'lost', or 'elsewhere' if another part publishes its end.
local function commit(lease_text, state, outcome, own_spent, device_seconds, used, segments)
  local lease = cjson.decode(lease_text)
  local id, worker_leases = lease.job_id, K.worker_leases .. lease.worker_id
  local token, was, unit, spent, parts, last = unpack(redis.call(
    'HMGET', K.record .. id, field_of(lease, 'token'), 'state', 'unit', 'spent', 'parts', field_of(lease, 'committed')))
  if token ~= lease.token then return 'lost' end
  -- The lease comes without a deadline: the child is not to be killed for a job that it has finished.
  redis.call('HSET', worker_leases, lease.token, lease_text)
  if is_open(was) then
    used = cjson.decode(used)
    if segments ~= '' then redis.call('XADD', K.log .. id, '*', 'part', lease.part, 'segments', segments) end
    end_job(id, state, outcome, used)
    add_costs(id, unit, spent, own_spent, device_seconds)
    add_total('audio ' .. fold(unit), used.audio_seconds)
    if state == 'succeeded' then note_job_cost(id, unit) end
  elseif last ~= token then
    count_device_time(id, unit, device_seconds)
  end
  redis.call('HSET', K.record .. id, field_of(lease, 'committed'), token)
  if parts ~= '1' and not may_publish(id, lease.part) then
    drop_lease(lease)
    redis.call('HDEL', worker_leases, lease.token)
    return 'elsewhere'
  end
  return is_open(was) and 'committed' or 'had ended'
end

local replies = {}
for index = 1, #ARGV, 7 do replies[#replies + 1] = commit(unpack(ARGV, index, index + 6)) end
return replies
