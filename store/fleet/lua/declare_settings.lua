-- Records which units a worker's settings have, unpublishes units that have been removed, and publishes the settings
-- that all workers should share. A published value stays while any worker that has it is running.
-- KEYS:
--   ...  the hashes whose fields are units, and then the key of each shared setting
-- ARGV:
--   worker_id     the worker, or '' for one that is about to start
--   digest        a digest of its units' names, which names its declaration
--   marks_json    the members of its declaration
--   keep_seconds  how long published values last
--   ...           each shared setting's value
-- Returns 1 if the caller must publish its units or else 0, and 1 if the same declaration was made in the last half
-- second or else 0. Then comes a pair for each disputed setting: its key, and a worker that has another value.
-- Uses: _clock

local worker_id, digest, marks_json, keep_seconds = unpack(ARGV, 1, 4)
local marks = cjson.decode(marks_json)
local time = now()
local hash_count = #KEYS - (#ARGV - 4)

-- A declaration is a Redis set of strings, called marks: "unit NAME" for each unit in a worker's settings, and others
-- that identify the worker. A later worker with the same identifying mark replaces the declaration.
local function declare(name, members)
  redis.call('ZADD', K.declarations, time, name)
  for first = 1, #members, 1000 do
    redis.call('SADD', K.declaration .. name, unpack(members, first, math.min(#members, first + 999)))
  end
  redis.call('EXPIRE', K.declarations, keep_seconds)
  redis.call('EXPIRE', K.declaration .. name, keep_seconds)
end

local function is_declared(mark)
  for _, name in ipairs(redis.call('ZRANGE', K.declarations, 0, -1)) do
    if redis.call('SISMEMBER', K.declaration .. name, mark) == 1 then return true end
  end
end

local function is_replaced(name)
  if tonumber(redis.call('ZSCORE', K.declarations, name)) < time - K.unit_seconds then return true end
  for _, mark in ipairs(marks) do
    local identifies_worker = not string.find(mark, '^unit ')
    if identifies_worker and redis.call('SISMEMBER', K.declaration .. name, mark) == 1 then return true end
  end
end

local function withdraw(name)
  redis.call('ZREM', K.declarations, name)
  for _, mark in ipairs(redis.call('SMEMBERS', K.declaration .. name)) do
    local unit = string.match(mark, '^unit (.*)$')
    if unit and not is_declared(mark) then
      for index = 1, hash_count do redis.call('HDEL', KEYS[index], unit) end
    end
  end
  redis.call('DEL', K.declaration .. name)
end

-- Publishes a shared setting, unless a running worker has published another value. Returns that worker's id.
local function share(key, value)
  local supporters = K.supporters .. key
  if redis.call('GET', key) ~= value then
    redis.call('ZREM', supporters, worker_id)
    for _, id in ipairs(redis.call('ZREVRANGE', supporters, 0, 20)) do
      if redis.call('EXISTS', K.presence .. id) == 1 then return id end
    end
    redis.call('DEL', supporters)
  end
  redis.call('SET', key, value, 'EX', keep_seconds)
  redis.call('ZADD', supporters, time, worker_id)
  redis.call('ZREMRANGEBYSCORE', supporters, '-inf', time - 60)
  redis.call('EXPIRE', supporters, 60)
end

local last_declared = tonumber(redis.call('ZSCORE', K.declarations, digest))
declare(digest, marks)
-- After an outage every declaration looks old, so none is withdrawn until this worker has been back for a moment.
if last_declared and last_declared > time - 3 then
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', K.declarations, 0, time - 5)) do
    if is_replaced(name) then withdraw(name) end
  end
end
local is_published = last_declared and redis.call('EXISTS', KEYS[1]) == 1
local was_fresh = last_declared and last_declared > time - 0.5
local reply = {is_published and 0 or 1, was_fresh and 1 or 0}
for index = 1, #KEYS - hash_count do
  local rival = share(KEYS[hash_count + index], ARGV[4 + index])
  if rival then reply[#reply + 1] = {KEYS[hash_count + index], rival} end
end
return reply
