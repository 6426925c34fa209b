-- Finds the messages that should be next in their queues and are missing, so that recovery resends them. It also
-- drops expired jobs from the indexes. Only the first call in each interval does anything.
-- ARGV:
--   interval_ms    the time between two searches in the fleet
--   fetch_seconds  the time that a worker gets between fetching a message and taking its lease
-- Returns nothing.
-- Uses: _clock, _groups, _indexes, _messages

local interval_ms, fetch_seconds = ARGV[1], ARGV[2]
if not redis.call('SET', K.loss_search, 1, 'NX', 'PX', interval_ms) then return end

for _, queue in ipairs(groups_in(K.sent)) do
  -- A search for a missing message reads the whole queue, so a longer queue gets fewer searches.
  local max_searches = math.max(1, math.min(1000, math.floor(100000 / (1 + redis.call('LLEN', queue)))))
  -- Whether a tag's message is still in its queue. If not, its part is scheduled to be resent.
  local function is_there(tag)
    local name = string.match(tag, '^%S+ %d+ (.*)$')
    local task = redis.call('HGET', K.record .. string.match(name, '^(.*)/'), 'task')
    if task and redis.call('LPOS', queue, build_message(tag, task), 'RANK', -1) then return true end
    redis.call('ZREM', K.sent, tag)
    if task then redis.call('ZADD', K.leases, 'NX', -(now() + fetch_seconds), name) end
  end
  for _ = 1, max_searches do
    local tag = first_in_group(K.sent, queue, 1)[1]
    if not tag or is_there(tag) then break end
  end
end

local function drop_expired(owner)
  local ids = index_key('ids', owner)
  local indexes = {index_key('open', owner), ids}
  for _, state in ipairs({'succeeded', 'failed', 'cancelled'}) do
    local index = index_key(state, owner)
    indexes[#indexes + 1] = index
    for _, unit in ipairs(groups_in(index)) do
      -- Drop entries, oldest first, until one still has a record. Later expired entries stay until that one expires.
      for _ = 1, 2000 do
        local entry = first_in_group(index, unit, 1)[1]
        local id = entry and string.match(entry, '^%S+ %S+ (.*)$')
        if not id or redis.call('EXISTS', K.record .. id) == 1 then break end
        redis.call('ZREM', index, entry)
        redis.call('ZREM', ids, id)
      end
    end
  end
  if owner and redis.call('EXISTS', unpack(indexes)) == 0 then redis.call('SREM', K.owners, owner) end
end

drop_expired()
for _, owner in ipairs(redis.call('SMEMBERS', K.owners)) do drop_expired(owner) end
