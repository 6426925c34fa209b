-- Redis's clock, in seconds. A script reads it once, so all of the script's writes have the same time.

local clock

local function now()
  if not clock then
    local time = redis.call('TIME')
    clock = time[1] + time[2] / 1e6
  end
  return clock
end

-- Moves `now()` forward, for a script that handles several jobs and needs their timestamps to sort in that order.
local function advance_clock(seconds)
  clock = now() + seconds
end
