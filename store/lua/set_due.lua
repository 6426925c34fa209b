-- KEYS: a sorted set by time
-- ARGV: members, then seconds from now
for index = 1, #ARGV - 1 do redis.call('ZADD', KEYS[1], now() + ARGV[#ARGV], ARGV[index]) end
