-- Counts the jobs that admission limits, and the producers that wait.
-- Returns the counts as JSON.
-- Uses: _counts

drop_dead_producers()
local counts = count_jobs(true)
counts.producers = redis.call('ZCARD', K.admission_queue)
return cjson.encode(counts)
