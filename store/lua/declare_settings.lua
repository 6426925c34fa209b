-- Notes which units a worker's settings have, unpublishes those that have been removed, and publishes the settings
-- that all workers should share. A published value stays for as long as a worker that has it is running.
-- KEYS: the hashes that are keyed by unit, and then the key of each shared setting
-- ARGV: worker id, a digest of its units' names, its marks as JSON, seconds to keep, then each shared setting's value
-- Returns 1 if its units must be published, and then each setting's key and a worker that has another value.
local worker_id, digest, marks, keep = ARGV[1], ARGV[2], cjson.decode(ARGV[3]), ARGV[4]
local time, hashes = now(), #KEYS - (#ARGV - 4)

-- A declaration is a set of marks: "unit NAME" for each unit, and others by which a later worker knows that it has
-- taken the place of those who declared it.
local function declare(name, members)
  redis.call('ZADD', K.declarations, time, name)
  for _, member in ipairs(members) do redis.call('SADD', K.declaration .. name, member) end
  redis.call('EXPIRE', K.declarations, keep)
  redis.call('EXPIRE', K.declaration .. name, keep)
end

local function is_declared(mark)
  for _, name in ipairs(redis.call('ZRANGE', K.declarations, 0, -1)) do
    if redis.call('SISMEMBER', K.declaration .. name, mark) == 1 then return true end
  end
end

local function is_replaced(name)
  if tonumber(redis.call('ZSCORE', K.declarations, name)) < time - K.unit_seconds then return true end
  for _, mark in ipairs(marks) do
    if not string.find(mark, '^unit ') and redis.call('SISMEMBER', K.declaration .. name, mark) == 1 then return true end
  end
end

local function withdraw(name)
  redis.call('ZREM', K.declarations, name)
  for _, mark in ipairs(redis.call('SMEMBERS', K.declaration .. name)) do
    local unit = string.match(mark, '^unit (.*)$')
    for index = 1, unit and not is_declared(mark) and hashes or 0 do redis.call('HDEL', KEYS[index], unit) end
  end
  redis.call('DEL', K.declaration .. name)
end

-- Returns a running worker that has the published value, if that is not this worker's.
local function share(key, value)
  local supporters = K.supporters .. key
  if redis.call('GET', key) ~= value then
    redis.call('ZREM', supporters, worker_id)
    for _, id in ipairs(redis.call('ZREVRANGE', supporters, 0, 20)) do
      if redis.call('EXISTS', K.presence .. id) == 1 then return id end
    end
    redis.call('DEL', supporters)
  end
  redis.call('SET', key, value, 'EX', keep)
  redis.call('ZADD', supporters, time, worker_id)
  redis.call('ZREMRANGEBYSCORE', supporters, '-inf', time - 60)
  redis.call('EXPIRE', supporters, 60)
end

local before = tonumber(redis.call('ZSCORE', K.declarations, digest))
declare(digest, marks)
-- After an outage every declaration is old, until its workers have been back for a moment.
for _, name in ipairs(before and before > time - 3 and redis.call('ZRANGEBYSCORE', K.declarations, 0, time - 5) or {}) do
  if is_replaced(name) then withdraw(name) end
end
local reply = {(before and redis.call('EXISTS', KEYS[1]) == 1) and 0 or 1}
for index = 1, #KEYS - hashes do
  local rival = share(KEYS[hashes + index], ARGV[4 + index])
  if rival then reply[#reply + 1] = {KEYS[hashes + index], rival} end
end
return reply
