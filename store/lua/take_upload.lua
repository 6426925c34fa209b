-- Takes an upload for deletion if no job owns it, after which no job can.
-- ARGV: its URL, the most seconds until an abandoned upload is due, the seconds until its deletion is tried again
local due = tonumber(redis.call('ZSCORE', K.uploads, ARGV[1]))
if not due or due > now() + ARGV[2] then return 0 end
redis.call('ZADD', K.uploads, -(now() + ARGV[3]), ARGV[1])
return 1
