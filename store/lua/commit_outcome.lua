-- Ends a job and, to save a round trip, may take the next.
-- Uses: _record, _messages, _claim, _riders, _presence
-- KEYS: what take_rider has, or none
-- ARGV: the lease, state, the outcome as JSON, the time spent as JSON or '', the job's seconds of the device or '',
--       the worker's stages without the job or '', the job's usage as JSON, then what take_rider has
-- Returns 'committed', 'had ended', 'lost', or 'elsewhere' if another part publishes the job's end. Then the rider if there is one.
local lease = cjson.decode(ARGV[1])

local function commit()
  local id, worker_leases = lease.job_id, K.worker_leases .. lease.worker_id
  local token, unit, spent, parts, last = unpack(redis.call(
    'HMGET', K.record .. id, field_of(lease, 'token'), 'unit', 'spent', 'parts', field_of(lease, 'committed')))
  if token ~= lease.token then return 'lost' end
  -- The lease comes without a deadline: the child is not to be killed for a job that it has finished.
  if lease.time_limit ~= cjson.null then redis.call('HSET', worker_leases, lease.token, ARGV[1]) end
  local used = cjson.decode(ARGV[7])
  local ended = end_job(id, ARGV[2], ARGV[3], used)
  if ended then
    add_costs(id, unit, spent, ARGV[4], ARGV[5])
    add_total('audio ' .. fold(unit), used.audio_seconds)
    if ARGV[2] == 'succeeded' then note_job_cost(id, unit) end
  elseif last ~= token then
    count_device_time(id, unit, ARGV[5])
  end
  redis.call('HSET', K.record .. id, field_of(lease, 'committed'), token)
  if parts ~= '1' and not may_publish(id, lease.part) then
    drop_lease(lease)
    redis.call('HDEL', worker_leases, lease.token)
    return 'elsewhere'
  end
  return ended and 'committed' or 'had ended'
end

local ending = commit()
local rider = #KEYS > 0 and take_rider(KEYS, ARGV[8], cjson.decode(ARGV[9]), cjson.decode(ARGV[10]))
show_stages(lease.worker_id, rider and ARGV[11] or ARGV[6])
return {ending, rider or nil}
