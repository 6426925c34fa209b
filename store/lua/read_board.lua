-- Each unit's demand and who could meet it, and what the asking worker has published of itself.
-- Uses: _presence
-- ARGV: worker id, seconds for which it counts as idle or 0, a folded unit that it may be about to load or '',
--       then the suffixes of kombu's lists for numeric priorities
-- Returns the board, the child's report or '', the milliseconds of its pause, and why its child is wanted back or ''.
local time, worker_id = now(), ARGV[1]

local function read_workers(ids)
  local fewest, holders, idle_holders = {}, {}, {}
  for _, id in ipairs(ids) do
    local serves, warm, loading, idle_until = unpack(redis.call(
      'HMGET', K.presence .. id, 'serves', 'warm', 'loading', 'idle_until'))
    if serves then
      local idle, count = tonumber(idle_until or 0) > time, 0
      for unit in string.gmatch((warm or '') .. (loading or ''), '[^,]+') do
        count, holders[unit] = count + 1, (holders[unit] or 0) + 1
        if idle then idle_holders[unit] = (idle_holders[unit] or 0) + 1 end
      end
      -- Most workers serve the same units, so the lists are read once for each that differs.
      fewest[serves] = math.min(fewest[serves] or math.huge, idle and count or math.huge)
    end
  end
  local units = {}
  for serves, count in pairs(fewest) do
    for unit, spellings in pairs(cjson.decode(serves)) do
      local found = units[unit] or {holders = holders[unit] or 0, idle_holders = idle_holders[unit] or 0, names = {}}
      for _, spelling in ipairs(spellings) do found.names[spelling] = true end
      if count < (found.emptiest_idle or math.huge) then found.emptiest_idle = count end
      units[unit] = found
    end
  end
  return units
end

-- kombu reads a message with a numeric priority only when every plain queue is empty. So it joins its plain queue.
local function length(queue)
  local lists = {}
  for index = 4, #ARGV do lists[index - 3] = queue .. ARGV[index] end
  if redis.call('EXISTS', unpack(lists)) > 0 then
    for _, list in ipairs(lists) do
      for _ = 1, math.min(100, redis.call('LLEN', list)) do redis.call('RPOPLPUSH', list, queue) end
    end
  end
  return redis.call('LLEN', queue)
end

local function draw()
  local ids = redis.call('ZRANGEBYSCORE', K.workers, time, '+inf')
  local units, known, listed = read_workers(ids), {}, redis.call('HGETALL', K.demand)
  for index = 1, #listed, 2 do known[listed[index]] = tonumber(listed[index + 1]) end
  -- A bare producer's message has no time. It came after the last look, which is never long ago while a worker runs.
  local looked = math.max(known.looked or time, time - 2)
  for unit, demand in pairs(units) do
    demand.waiting, demand.waited, demand.served_ago = {}, {}, {}
    for rank, priority in ipairs({'high', 'normal', 'low'}) do
      local count, field = 0, priority .. ':' .. unit
      for name in pairs(demand.names) do count = count + length(queue_of(name, priority)) end
      if count == 0 and known[field] then redis.call('HDEL', K.demand, field) end
      if count > 0 and not known[field] then redis.call('HSET', K.demand, field, looked) end
      demand.waiting[rank], demand.waited[rank] = count, count > 0 and time - (known[field] or looked) or 0
      demand.served_ago[rank] = time - (known['served:' .. field] or 0)
    end
    demand.names, demand.load, demand.pace = nil, known['load:' .. unit], known['pace:' .. unit]
    demand.loaded_ago = math.max(0, time - (known['loaded:' .. unit] or 0))
  end
  redis.call('HSET', K.demand, 'looked', time)
  redis.call('EXPIRE', K.demand, K.demand_seconds)
  local board = cjson.encode({workers = #ids, units = units})
  -- A drawing costs more in a larger fleet, so it lasts longer there: a tenth of a second with 1,000 workers.
  if #ids >= 10 then redis.call('SET', K.board, board, 'PX', math.floor(#ids / 10)) end
  return board
end

-- Of workers who are about to load one unit, each sees those that asked before it.
local board = ARGV[3] == '' and redis.call('GET', K.board) or draw()
local paused = math.max(0, redis.call('PTTL', K.pause .. worker_id))
if ARGV[3] ~= '' then set_presence(worker_id, 'loading', ARGV[3]) end
if tonumber(ARGV[2]) > 0 and paused == 0 then set_presence(worker_id, 'idle_until', time + ARGV[2]) end
local child, closing, due = unpack(redis.call('HMGET', K.presence .. worker_id, 'child', 'closing', 'message_due'))
local wanted_for = closing and 'closing' or due == '1' and 'message' or ''
if wanted_for == '' and redis.call('EXISTS', K.orders .. worker_id, K.sweeps) > 0 then
  wanted_for = redis.call('EXISTS', K.orders .. worker_id) == 1 and 'order' or 'sweep'
end
return {board, child or '', paused, wanted_for}
