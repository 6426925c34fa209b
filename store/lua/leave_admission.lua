-- Uses: _counts
-- ARGV: the id that the job would have had
-- Returns 1 if it was accepted after all.
leave_admission(ARGV[1])
return redis.call('EXISTS', K.record .. ARGV[1])
