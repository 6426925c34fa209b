-- Postpones members of a schedule, except any that have been taken or removed.
-- KEYS:
--   schedule  a sorted set whose scores are due times
-- ARGV:
--   ...  the members, and last the seconds from now
-- Returns nothing.
-- Uses: _clock

local schedule = KEYS[1]
for index = 1, #ARGV - 1 do
  if tonumber(redis.call('ZSCORE', schedule, ARGV[index]) or -1) > 0 then
    redis.call('ZADD', schedule, now() + ARGV[#ARGV], ARGV[index])
  end
end
