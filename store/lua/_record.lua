local function read_whole_record(id)
  local fields, listed = {}, redis.call('HGETALL', K.record .. id)
  for index = 1, #listed, 2 do fields[listed[index]] = listed[index + 1] end
  return fields
end

local is_bulky = {order = true, message = true, result = true}

-- A record without its request and its result, which may be megabytes.
local function read_record(id)
  local fields, names = {}, {}
  for _, name in ipairs(redis.call('HKEYS', K.record .. id)) do
    if not is_bulky[name] then names[#names + 1] = name end
  end
  for index, value in ipairs(names[1] and redis.call('HMGET', K.record .. id, unpack(names)) or {}) do
    fields[names[index]] = value
  end
  return fields
end

-- The numbers of the parts that have this field, in order.
local function parts_with(fields, name)
  local parts = {}
  for field in pairs(fields) do
    parts[#parts + 1] = tonumber(string.match(field, '^part:(%d+):' .. name .. '$'))
  end
  table.sort(parts)
  return parts
end

local function is_leased(id, part)
  return tonumber(redis.call('ZSCORE', K.leases, id .. '/' .. part) or 0) > 0
end

-- Sets a running job back to queued if none of its parts is leased.
local function note_if_waiting(id)
  local fields = read_record(id)
  for _, part in ipairs(parts_with(fields, 'token')) do
    if is_leased(id, part) then return end
  end
  if fields.state == 'running' then redis.call('HSET', K.record .. id, 'state', 'queued', 'queued_at', now()) end
end

-- Gives an open job to another unit.
local function move_job(id, created, from, to)
  redis.call('HSET', K.record .. id, 'unit', to)
  local owner = redis.call('HGET', K.record .. id, 'owner')
  remove_from_index('open', owner, entry_of(id, from, created))
  add_to_index('open', owner, entry_of(id, to, created))
end

-- Counts a part's seconds of the device, which may be '', for its job and its key.
local function count_device_time(id, unit, seconds)
  if seconds == '' then return end
  redis.call('HINCRBYFLOAT', K.record .. id, 'device_seconds', seconds)
  add_usage(redis.call('HGET', K.record .. id, 'owner'), unit, 'device_seconds', seconds)
end

-- Once a unit is done with a job, moves the unit's running average towards the job's whole device time.
local function note_job_cost(id, unit)
  local seconds, field = redis.call('HGET', K.record .. id, 'device_seconds'), 'cost ' .. fold(unit)
  if not seconds then return end
  redis.call('HSET', K.totals, field, 0.9 * (redis.call('HGET', K.totals, field) or seconds) + 0.1 * seconds)
  redis.call('HDEL', K.record .. id, 'device_seconds')
end

-- Adds a part's timings to its job's, and its seconds of the device to its unit's pace. Either may be ''.
local function add_costs(id, unit, before, spent, device_seconds)
  for stage, seconds in pairs(spent ~= '' and cjson.decode(spent) or {}) do
    add_total('seconds ' .. fold(unit) .. ' ' .. stage, seconds)
  end
  if before and spent ~= '' then
    local sum = cjson.decode(before)
    for stage, seconds in pairs(cjson.decode(spent)) do sum[stage] = (sum[stage] or 0) + seconds end
    spent = cjson.encode(sum)
  end
  if spent ~= '' then redis.call('HSET', K.record .. id, 'spent', spent) end
  count_device_time(id, unit, device_seconds)
  if device_seconds ~= '' then
    local field = 'pace:' .. fold(unit)
    local pace = redis.call('HGET', K.demand, field) or device_seconds
    redis.call('HSET', K.demand, field, 0.75 * pace + 0.25 * device_seconds)
  end
end
