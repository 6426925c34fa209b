-- KEYS: record, uploads
-- ARGV: the copied input or '', then the record's fields and values in turn
if redis.call('EXISTS', KEYS[1]) == 1 then return 0 end
redis.call('HSET', KEYS[1], 'state', 'queued', 'created', now(), unpack(ARGV, 2))
-- From here on the record owns the file.
redis.call('ZREM', KEYS[2], ARGV[1])
return 1
