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

for _, state in ipairs({'succeeded', 'failed', 'cancelled'}) do
  for _, unit in ipairs(groups_in(K.index .. state)) do
    -- Entries are in order of acceptance, so one that ended late holds back the rest for a while.
    for _ = 1, 2000 do
      local entry = oldest_of(K.index .. state, unit, 1)[1]
      if not entry or redis.call('EXISTS', K.record .. string.match(entry, '^%S+ %S+ (.*)$')) == 1 then break end
      redis.call('ZREM', K.index .. state, entry)
    end
  end
end
