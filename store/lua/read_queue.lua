-- KEYS: a queue
-- Returns its length, and when its next message's job was queued if the job has a record.
local is_json, message = pcall(cjson.decode, redis.call('LINDEX', KEYS[1], -1) or '')
local id = is_json and type(message) == 'table' and type(message.headers) == 'table' and message.headers.id
return {redis.call('LLEN', KEYS[1]), type(id) == 'string' and redis.call('HGET', K.record .. id, 'queued_at') or ''}
