-- Gives jobs their outcomes, each unless it has ended or its lease is lost.
-- ARGV:
--   ...  for each job: its lease, its new state, its result or error as JSON, its timings as JSON or '', its device
--        seconds or '', its usage as JSON, and the segments that its log still lacks or ''
-- Returns for each job 'committed', 'had ended', 'lost', or 'elsewhere' if another part publishes the outcome.
-- Uses: _costs, _counters, _end_job, _leases, _publishing, _state, _units

local function commit(lease_json, state, outcome, part_spent, device_seconds, used, segments)
  local lease = cjson.decode(lease_json)
  local id = lease.job_id
  local worker_leases = K.worker_leases .. lease.worker_id
  local token, old_state, unit, spent, parts, committed_token = unpack(redis.call('HMGET', K.record .. id,
    part_field(lease.part, 'token'), 'state', 'unit', 'spent', 'parts', part_field(lease.part, 'committed')))
  if token ~= lease.token then return 'lost' end
  -- The caller sends the lease without its deadline, so that the parent won't kill the child over a finished job.
  redis.call('HSET', worker_leases, lease.token, lease_json)
  if is_open(old_state) then
    used = cjson.decode(used)
    if segments ~= '' then redis.call('XADD', K.log .. id, '*', 'part', lease.part, 'segments', segments) end
    end_job(id, state, outcome, used)
    add_costs(id, unit, spent, part_spent, device_seconds)
    add_total('audio ' .. fold_unit(unit), used.audio_seconds)
    if state == 'succeeded' then update_job_cost(id, unit) end
  elseif committed_token ~= token then
    count_device_time(id, unit, device_seconds)
  end
  redis.call('HSET', K.record .. id, part_field(lease.part, 'committed'), token)
  if parts ~= '1' and not may_publish(id, lease.part) then
    drop_lease(lease)
    redis.call('HDEL', worker_leases, lease.token)
    return 'elsewhere'
  end
  return is_open(old_state) and 'committed' or 'had ended'
end

local replies = {}
for index = 1, #ARGV, 7 do replies[#replies + 1] = commit(unpack(ARGV, index, index + 6)) end
return replies
