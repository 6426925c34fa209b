-- Counting what each key uses, by day and unit.
-- Uses: _clock, _counters, _units

local function todays_usage()
  return K.usage .. math.floor(now() / 86400)
end

local function add_usage(owner, unit, name, amount)
  add_to_counter(todays_usage(), (owner or '') .. ' ' .. fold_unit(unit) .. ' ' .. name, amount)
  -- The daily audio quota needs the key's sum over all units.
  if name == 'audio_seconds' then add_to_counter(todays_usage(), owner or '', amount) end
end

-- Counts the usage of a job that a worker has started. `used` maps names to amounts. A job that was stopped has none,
-- and is charged for what it has done so far. The record keeps what was counted, so a retry adds only the rest.
local function count_usage(id, used)
  local owner, unit, started, unmetered, counted, seconds, progress, saved = unpack(redis.call(
    'HMGET', K.record .. id, 'owner', 'unit', 'started', 'unmetered', 'counted', 'seconds', 'progress', 'used'))
  if unmetered or not started then return end
  used = used or (saved and cjson.decode(saved)) or {audio_seconds = (seconds or 0) * (progress or 0)}
  counted = cjson.decode(counted or '{}')
  used.jobs = 1
  for name, amount in pairs(used) do
    add_usage(owner, unit, name, amount - (counted[name] or 0))
    counted[name] = math.max(amount, counted[name] or 0)
  end
  redis.call('HSET', K.record .. id, 'counted', cjson.encode(counted))
end
