-- Accounting for the time that a job's parts take.
-- Uses: _counters, _units, _usage

-- Adds a part's device seconds, or '' for none, to its job and to its key's usage.
local function count_device_time(id, unit, seconds)
  if seconds == '' then return end
  redis.call('HINCRBYFLOAT', K.record .. id, 'device_seconds', seconds)
  add_usage(redis.call('HGET', K.record .. id, 'owner'), unit, 'device_seconds', seconds)
end

-- Updates the unit's moving average of device seconds per job. Call it when the unit is done with a job.
local function update_job_cost(id, unit)
  local seconds = redis.call('HGET', K.record .. id, 'device_seconds')
  local field = 'cost ' .. fold_unit(unit)
  if not seconds then return end
  redis.call('HSET', K.totals, field, 0.9 * (redis.call('HGET', K.totals, field) or seconds) + 0.1 * seconds)
  redis.call('HDEL', K.record .. id, 'device_seconds')
end

-- Adds a part's timings to its job's, and updates the unit's pace: a moving average of device seconds per part.
-- `job_spent` is the record's `spent`. `spent` and `device_seconds` are the part's, and either may be ''.
local function add_costs(id, unit, job_spent, spent, device_seconds)
  for stage, seconds in pairs(spent ~= '' and cjson.decode(spent) or {}) do
    -- `busy` is not a stage: it overlaps them all.
    if stage ~= 'busy' then add_total('seconds ' .. fold_unit(unit) .. ' ' .. stage, seconds) end
  end
  if job_spent and spent ~= '' then
    local sum = cjson.decode(job_spent)
    for stage, seconds in pairs(cjson.decode(spent)) do sum[stage] = (sum[stage] or 0) + seconds end
    spent = cjson.encode(sum)
  end
  if spent ~= '' then redis.call('HSET', K.record .. id, 'spent', spent) end
  count_device_time(id, unit, device_seconds)
  if device_seconds ~= '' then
    local field = 'pace:' .. fold_unit(unit)
    local pace = redis.call('HGET', K.demand, field) or device_seconds
    redis.call('HSET', K.demand, field, 0.75 * pace + 0.25 * device_seconds)
  end
end
