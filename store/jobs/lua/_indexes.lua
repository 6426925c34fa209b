-- The sorted sets by which jobs are listed and counted. Each index exists for the whole fleet, and for each key.
-- Uses: _units

-- A job's member in an index. Members sort by unit and then by age.
local function index_entry(id, unit, created)
  return string.format('%s %017.6f %s', fold_unit(unit), created, id)
end

-- The Redis key of the fleet's index, or of one owner's.
local function index_key(name, owner)
  return K.index .. name .. (owner and ':' .. owner or '')
end

local function add_to_index(name, owner, entry)
  redis.call('ZADD', index_key(name), 0, entry)
  if owner then
    redis.call('ZADD', index_key(name, owner), 0, entry)
    redis.call('SADD', K.owners, owner)
  end
end

local function remove_from_index(name, owner, entry)
  redis.call('ZREM', index_key(name), entry)
  if owner then redis.call('ZREM', index_key(name, owner), entry) end
end
