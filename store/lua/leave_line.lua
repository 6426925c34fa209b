-- ARGV: the id that the job would have had
-- Returns 1 if it was accepted after all.
redis.call('ZREM', K.line_alive, ARGV[1])
if redis.call('ZREM', K.line, ARGV[1]) == 1 then ring() end
return redis.call('EXISTS', K.record .. ARGV[1])
