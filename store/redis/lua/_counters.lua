-- Counters are summed in Lua and written once as the script ends, since a script that ends many jobs adds to the same
-- few counters again and again.

local sums = {}

local function add_to_counter(key, field, amount)
  if (tonumber(amount) or 0) <= 0 then return end
  sums[key] = sums[key] or {}
  sums[key][field] = (sums[key][field] or 0) + amount
end

-- Writes the sums to Redis. scripts.py passes the reply of every script that includes this file through here.
local function flush_counters(reply)
  for key, amounts in pairs(sums) do
    for field, amount in pairs(amounts) do redis.call('HINCRBYFLOAT', key, field, amount) end
    redis.call('EXPIRE', key, key == K.totals and K.stale_seconds or K.usage_seconds)
  end
  return reply
end

-- Adds to one of the fleet's totals, which the metrics show.
local function add_total(field, amount)
  add_to_counter(K.totals, field, amount)
end
