-- Sets when members of a schedule are due.
-- KEYS:
--   schedule  a sorted set whose scores are due times
-- ARGV:
--   ...  the members, and last the seconds from now
-- Returns nothing.
-- Uses: _clock

local schedule = KEYS[1]
for index = 1, #ARGV - 1 do redis.call('ZADD', schedule, now() + ARGV[#ARGV], ARGV[index]) end
