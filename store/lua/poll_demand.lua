-- Reads each unit's demand and who could meet it. Notes since when each queue has had jobs, and whether the asking
-- worker is idle or about to load.
-- Uses: _presence
-- ARGV: worker id, seconds for which it counts as idle or 0, a folded unit that it may be about to load or '',
--       then the suffixes of kombu's lists for numeric priorities
-- Returns the demand, the child's report or '', the milliseconds of its pause, why its child is wanted back or '',
-- and then the queues that need merge_priorities.
local time, worker_id = now(), ARGV[1]

local function read_workers(ids)
  local fewest, warm_workers, idle_warm_workers = {}, {}, {}
  for _, id in ipairs(ids) do
    local serves, warm, loading, idle_until = unpack(redis.call(
      'HMGET', K.presence .. id, 'serves', 'warm', 'loading', 'idle_until'))
    if serves then
      local idle, count = tonumber(idle_until or 0) > time, 0
      for unit in string.gmatch((warm or '') .. (loading or ''), '[^,]+') do
        count, warm_workers[unit] = count + 1, (warm_workers[unit] or 0) + 1
        if idle then idle_warm_workers[unit] = (idle_warm_workers[unit] or 0) + 1 end
      end
      -- Most workers serve the same units, so the lists are read once for each that differs.
      fewest[serves] = math.min(fewest[serves] or math.huge, idle and count or math.huge)
    end
  end
  local units = {}
  for serves, count in pairs(fewest) do
    for unit, spellings in pairs(cjson.decode(serves)) do
      local found = units[unit]
        or {warm_workers = warm_workers[unit] or 0, idle_warm_workers = idle_warm_workers[unit] or 0, names = {}}
      for _, spelling in ipairs(spellings) do found.names[spelling] = true end
      if count < (found.emptiest_idle or math.huge) then found.emptiest_idle = count end
      units[unit] = found
    end
  end
  return units
end

local unmerged = {}

local function length(queue)
  local count, lists = redis.call('LLEN', queue), {}
  for index = 4, #ARGV do lists[index - 3] = queue .. ARGV[index] end
  if redis.call('EXISTS', unpack(lists)) > 0 then
    unmerged[#unmerged + 1] = queue
    for _, list in ipairs(lists) do count = count + redis.call('LLEN', list) end
  end
  return count
end

local function measure()
  local ids = redis.call('ZRANGEBYSCORE', K.workers, time, '+inf')
  local units, known, listed = read_workers(ids), {}, redis.call('HGETALL', K.demand)
  for index = 1, #listed, 2 do known[listed[index]] = tonumber(listed[index + 1]) end
  -- A bare producer's message has no time. It came after the last poll, which is never long ago while a worker runs.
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
  local measured = cjson.encode({workers = #ids, units = units})
  -- This costs more in a larger fleet, so its result is shared for longer: a tenth of a second with 1,000 workers.
  if #ids >= 10 then redis.call('SET', K.shared_demand, measured, 'PX', math.floor(#ids / 10)) end
  return measured
end

-- Of workers who are about to load one unit, each sees those that asked before it.
local measured = ARGV[3] == '' and redis.call('GET', K.shared_demand) or measure()
local paused = math.max(0, redis.call('PTTL', K.pause .. worker_id))
if ARGV[3] ~= '' then set_presence(worker_id, 'loading', ARGV[3]) end
if tonumber(ARGV[2]) > 0 and paused == 0 then set_presence(worker_id, 'idle_until', time + ARGV[2]) end
local child, closing, due = unpack(redis.call('HMGET', K.presence .. worker_id, 'child', 'closing', 'message_due'))
local wanted_for = closing and 'closing' or due == '1' and 'message' or ''
if wanted_for == '' and redis.call('EXISTS', K.commands .. worker_id, K.sweeps) > 0 then
  wanted_for = redis.call('EXISTS', K.commands .. worker_id) == 1 and 'command' or 'sweep'
end
return {measured, child or '', paused, wanted_for, unpack(unmerged)}
