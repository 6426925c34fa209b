-- Finds the messages that should be next in their queues and aren't there, and the index entries of expired jobs.
-- One worker's call in each round does the work.
-- Uses: _groups, _record, _messages
-- ARGV: the milliseconds of a round, the seconds that a worker who has fetched a message gets to take its lease
if not redis.call('SET', K.loss_search, 1, 'NX', 'PX', ARGV[1]) then return end

for _, queue in ipairs(groups_in(K.sent)) do
  -- A search ends at once when the message is next, and reads the whole queue only when it is gone.
  local most = math.max(1, math.min(1000, math.floor(100000 / (1 + redis.call('LLEN', queue)))))
  local function is_there(tag)
    local name = string.match(tag, '^%S+ %d+ (.*)$')
    local task = redis.call('HGET', K.record .. string.match(name, '^(.*)/'), 'task')
    if task and redis.call('LPOS', queue, message_of(tag, task), 'RANK', -1) then return true end
    redis.call('ZREM', K.sent, tag)
    if task then redis.call('ZADD', K.leases, 'NX', -(now() + ARGV[2]), name) end
  end
  for _ = 1, most do
    local tag = oldest_of(K.sent, queue, 1)[1]
    if not tag or is_there(tag) then break end
  end
end

local function drop_expired(owner)
  local ids = index_of('ids', owner)
  local indexes = {index_of('open', owner), ids}
  for _, state in ipairs({'succeeded', 'failed', 'cancelled'}) do
    local index = index_of(state, owner)
    indexes[#indexes + 1] = index
    for _, unit in ipairs(groups_in(index)) do
      -- Entries are in order of acceptance, so one that ended late holds back the rest for a while.
      for _ = 1, 2000 do
        local entry = oldest_of(index, unit, 1)[1]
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
