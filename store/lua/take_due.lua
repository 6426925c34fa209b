-- Takes members whose time has come. They come due again later, in case the taker dies.
-- KEYS: a sorted set by time
-- ARGV: seconds until then
local due = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now(), 'LIMIT', 0, 100)
for _, member in ipairs(due) do redis.call('ZADD', KEYS[1], now() + ARGV[1], member) end
return due
