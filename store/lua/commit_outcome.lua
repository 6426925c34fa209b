-- KEYS: record, log
-- ARGV: part, token, state, 'result' or 'error', the outcome as JSON
-- Returns the job's state, which is another if it had ended already, or nothing if the lease was lost.
if not holds(KEYS[1], ARGV[1], ARGV[2]) then return false end
end_job(KEYS[1], KEYS[2], ARGV[3], ARGV[4], ARGV[5])
return redis.call('HGET', KEYS[1], 'state')
