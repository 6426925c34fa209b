-- KEYS: presence
-- ARGV: seconds to last, the child's report as JSON, its process id, its units as ",one,two,", the one that it loads or ''
redis.call('HSET', KEYS[1], 'child', ARGV[2], 'pid', ARGV[3], 'warm', ARGV[4], 'loading', ARGV[5], 'at', now())
-- Only the parent keeps a presence alive.
if redis.call('TTL', KEYS[1]) < 0 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end
