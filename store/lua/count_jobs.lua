-- Uses: _counts
drop_dead_producers()
local counts = count_jobs(true)
counts.producers = redis.call('ZCARD', K.admission_queue)
return cjson.encode(counts)
