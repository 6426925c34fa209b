-- Takes the lease on the part that a Celery message was for.
-- Uses: _record, _wake, _claim
-- ARGV: the lease, the terms, the message's delivery tag
-- The lease now brings the job back after a crash. kombu would also do so while it runs, if it is slow.
redis.call('HDEL', K.unacked, ARGV[3])
redis.call('ZREM', K.unacked_index, ARGV[3])
return claim(cjson.decode(ARGV[1]), cjson.decode(ARGV[2]))
