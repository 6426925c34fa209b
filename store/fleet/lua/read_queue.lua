-- Reads a queue's length and the age of its next message.
-- KEYS:
--   queue  the queue
-- Returns the length, and when the next message's job was queued, or '' if that job has no record.

local queue = KEYS[1]
local is_json, message = pcall(cjson.decode, redis.call('LINDEX', queue, -1) or '')
local id = is_json and type(message) == 'table' and type(message.headers) == 'table' and message.headers.id
local queued_at = type(id) == 'string' and redis.call('HGET', K.record .. id, 'queued_at')
return {redis.call('LLEN', queue), queued_at or ''}
