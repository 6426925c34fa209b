-- Reads each unit's demand, and the workers that could meet it. It also records since when each queue has had jobs,
-- and whether the asking worker is idle or about to load.
-- ARGV:
--   worker_id      the asking worker
--   idle_seconds   how long it counts as idle, or 0
--   about_to_load  a folded unit that it may be about to load, or ''
--   ...            the suffixes of kombu's lists for numeric priorities
-- Returns the demand as JSON, the child's report or '', the milliseconds left of the worker's pause, why its child
-- should stop taking riders or '', and then the queues that need merge_priorities.lua.
-- Uses: _clock, _presence, _units

local worker_id, idle_seconds, about_to_load = unpack(ARGV, 1, 3)
local time = now()

-- For each unit that any worker serves: its spellings, its warm workers, and the fewest units on any idle worker.
local function read_workers(ids)
  local fewest, warm_workers, idle_warm_workers = {}, {}, {}
  for _, id in ipairs(ids) do
    local serves, warm, loading, idle_until = unpack(redis.call(
      'HMGET', K.presence .. id, 'serves', 'warm', 'loading', 'idle_until'))
    if serves then
      local idle = tonumber(idle_until or 0) > time
      local count = 0
      for unit in string.gmatch((warm or '') .. (loading or ''), '[^,]+') do
        count = count + 1
        warm_workers[unit] = (warm_workers[unit] or 0) + 1
        if idle then idle_warm_workers[unit] = (idle_warm_workers[unit] or 0) + 1 end
      end
      -- Workers mostly serve the same units, so they are grouped by `serves`, and each distinct list is parsed once.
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

-- A queue's length, including kombu's lists for numeric priorities. If those exist, the queue is added to `unmerged`.
local function queue_length(queue)
  local count = redis.call('LLEN', queue)
  local lists = {}
  for index = 4, #ARGV do lists[index - 3] = queue .. ARGV[index] end
  if redis.call('EXISTS', unpack(lists)) > 0 then
    unmerged[#unmerged + 1] = queue
    for _, list in ipairs(lists) do count = count + redis.call('LLEN', list) end
  end
  return count
end

local function measure()
  local ids = redis.call('ZRANGEBYSCORE', K.workers, time, '+inf')
  local units = read_workers(ids)
  local known = {}
  local listed = redis.call('HGETALL', K.demand)
  for index = 1, #listed, 2 do known[listed[index]] = tonumber(listed[index + 1]) end
  -- A bare producer's message has no timestamp, so it counts as having come just after the last poll.
  local last_poll = math.max(known.looked or time, time - 2)
  for unit, demand in pairs(units) do
    demand.waiting, demand.waited, demand.served_ago = {}, {}, {}
    for rank, priority in ipairs({'high', 'normal', 'low'}) do
      local count = 0
      local field = priority .. ':' .. unit
      for name in pairs(demand.names) do count = count + queue_length(queue_name(name, priority)) end
      if count == 0 and known[field] then redis.call('HDEL', K.demand, field) end
      if count > 0 and not known[field] then redis.call('HSET', K.demand, field, last_poll) end
      demand.waiting[rank] = count
      demand.waited[rank] = count > 0 and time - (known[field] or last_poll) or 0
      demand.served_ago[rank] = time - (known['served:' .. field] or 0)
    end
    demand.names = nil
    demand.load = known['load:' .. unit]
    demand.pace = known['pace:' .. unit]
    demand.loaded_ago = math.max(0, time - (known['loaded:' .. unit] or 0))
  end
  redis.call('HSET', K.demand, 'looked', time)
  redis.call('EXPIRE', K.demand, K.stale_seconds)
  local measured = cjson.encode({workers = #ids, units = units})
  -- With 10 or more workers, the measured demand is cached for all of them. Measuring costs more in a larger fleet, so
  -- the cache lasts longer there: 0.1 s with 1,000 workers.
  if #ids >= 10 then redis.call('SET', K.shared_demand, measured, 'PX', math.floor(#ids / 10)) end
  return measured
end

-- A worker that is about to load always measures afresh, so that it sees any peer that began the same load first.
local measured = about_to_load == '' and redis.call('GET', K.shared_demand) or measure()
local paused = math.max(0, redis.call('PTTL', K.pause .. worker_id))
if about_to_load ~= '' then set_presence(worker_id, 'loading', about_to_load) end
if tonumber(idle_seconds) > 0 and paused == 0 then set_presence(worker_id, 'idle_until', time + idle_seconds) end
local child, closing, due = unpack(redis.call('HMGET', K.presence .. worker_id, 'child', 'closing', 'message_due'))
local wanted_for = ''
if closing then
  wanted_for = 'closing'
elseif due == '1' then
  wanted_for = 'message'
elseif redis.call('EXISTS', K.commands .. worker_id, K.sweeps) > 0 then
  wanted_for = redis.call('EXISTS', K.commands .. worker_id) == 1 and 'command' or 'sweep'
end
return {measured, child or '', paused, wanted_for, unpack(unmerged)}
