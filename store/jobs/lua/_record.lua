-- Reading a job's record as a table, and small changes to it. fields.py lists the record's fields.
-- Uses: _clock, _indexes, _leases

local function read_whole_record(id)
  local fields = {}
  local listed = redis.call('HGETALL', K.record .. id)
  for index = 1, #listed, 2 do fields[listed[index]] = listed[index + 1] end
  return fields
end

local is_bulky = {order = true, message = true, result = true}

-- Reads a record without its request and its result, which may be megabytes.
local function read_record(id)
  local fields, names = {}, {}
  for _, name in ipairs(redis.call('HKEYS', K.record .. id)) do
    if not is_bulky[name] then names[#names + 1] = name end
  end
  if #names == 0 then return fields end
  for index, value in ipairs(redis.call('HMGET', K.record .. id, unpack(names))) do
    fields[names[index]] = value
  end
  return fields
end

-- The sorted numbers of the parts that have the field `name`. With 'tries', those are all the open parts.
local function parts_with(fields, name)
  local parts = {}
  for field in pairs(fields) do
    parts[#parts + 1] = tonumber(string.match(field, '^part:(%d+):' .. name .. '$'))
  end
  table.sort(parts)
  return parts
end

-- Sets a running job's state back to queued if none of its parts is leased.
local function mark_queued_if_unleased(id)
  local fields = read_record(id)
  for _, part in ipairs(parts_with(fields, 'token')) do
    if is_leased(id, part) then return end
  end
  if fields.state == 'running' then redis.call('HSET', K.record .. id, 'state', 'queued', 'queued_at', now()) end
end

-- Moves an open job to another unit, in its record and in the indexes.
local function move_job(id, created, from, to)
  redis.call('HSET', K.record .. id, 'unit', to)
  local owner = redis.call('HGET', K.record .. id, 'owner')
  remove_from_index('open', owner, index_entry(id, from, created))
  add_to_index('open', owner, index_entry(id, to, created))
end
