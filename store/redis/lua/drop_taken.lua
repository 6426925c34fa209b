-- Removes a member that `take_due` gave out, unless it has been scheduled again since.
-- KEYS:
--   schedule  a sorted set whose scores are due times
-- ARGV:
--   member
-- Returns nothing.

local schedule, member = KEYS[1], ARGV[1]
local score = redis.call('ZSCORE', schedule, member)
if score and tonumber(score) < 0 then redis.call('ZREM', schedule, member) end
