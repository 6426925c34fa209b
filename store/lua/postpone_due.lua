-- Postpones each member's due time, unless it has been taken or removed.
-- KEYS: a sorted set by time
-- ARGV: members, then seconds from now
for index = 1, #ARGV - 1 do
  if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[index]) or -1) > 0 then
    redis.call('ZADD', KEYS[1], now() + ARGV[#ARGV], ARGV[index])
  end
end
