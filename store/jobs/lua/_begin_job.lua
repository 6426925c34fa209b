-- Creating a job's record. Every accepted job starts here.
-- Uses: _clock, _indexes, _reserved

-- The arguments after `priority` are further record fields, as names and values that alternate.
local function begin_job(id, task, unit, priority, ...)
  local time = string.format('%.6f', now())
  -- A part counts as open for as long as its `tries` field exists.
  redis.call('HSET', K.record .. id, 'format', K.format, 'parts', 1, 'part:0:tries', 0, 'state', 'queued',
    'created', time, 'queued_at', time, 'task', task, 'unit', unit, 'priority', priority, ...)
  local owner, reserved = unpack(redis.call('HMGET', K.record .. id, 'owner', 'reserved'))
  add_to_index('open', owner, index_entry(id, unit, time))
  reserve_audio(owner, reserved)
  -- Only UUIDs can be looked up by a prefix.
  if #id == 36 and string.find(id, '^%x+%-%x+%-%x+%-%x+%-%x+$') then add_to_index('ids', owner, id) end
end
