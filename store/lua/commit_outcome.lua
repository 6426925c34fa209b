-- Ends a job and, to save a round trip, may take the next.
-- Uses: _claim, _take, _presence
-- KEYS: what take_rider has, or none
-- ARGV: the lease, state, the outcome as JSON, the time spent as JSON or '', the job's seconds of the device or '',
--       the worker's stages without the job or '', then what take_rider has
-- Returns 'committed', 'had ended' or 'lost', and the rider if there is one.
local lease = cjson.decode(ARGV[1])

local function commit()
  local record, held = K.record .. lease.job_id, K.held .. lease.worker_id
  local token, unit = unpack(redis.call('HMGET', record, field_of(lease, 'token'), 'unit'))
  if token ~= lease.token then return 'lost' end
  -- The lease comes without a deadline: the child is not to be killed for a job that it has finished.
  if lease.time_limit ~= cjson.null then redis.call('HSET', held, lease.token, ARGV[1]) end
  if ARGV[4] ~= '' then redis.call('HSET', record, 'spent', ARGV[4]) end
  if not end_job(lease.job_id, ARGV[2], ARGV[3]) then return 'had ended' end
  if ARGV[5] ~= '' then
    local field = 'pace:' .. fold(unit)
    redis.call('HSET', K.demand, field, 0.75 * (redis.call('HGET', K.demand, field) or ARGV[5]) + 0.25 * ARGV[5])
  end
  return 'committed'
end

local ending = commit()
local rider = #KEYS > 0 and take(KEYS, ARGV[7], cjson.decode(ARGV[8]), cjson.decode(ARGV[9]))
show_stages(lease.worker_id, rider and ARGV[10] or ARGV[6])
return {ending, rider or nil}
