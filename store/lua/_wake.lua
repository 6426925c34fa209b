-- Sends the message that wakes a worker for a part: Celery's protocol 2, in kombu's envelope. It holds no request,
-- since the record has it. `place` is 'first' or 'last' in the queue, and `priority` may overrule the job's own.
local function wake(id, part, place, priority)
  local task, unit, own = unpack(redis.call('HMGET', K.record .. id, 'task', 'unit', 'priority'))
  priority = priority or own
  local queue = K.queue .. unit .. (priority == 'normal' and '' or '.' .. priority)
  local time = now()
  local message = cjson.encode({
    body = '[[], {}, {}]',
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {lang = 'py', task = task, id = id, root_id = id, [K.part_header] = tonumber(part)},
    properties = {
      correlation_id = id,
      delivery_info = {exchange = '', routing_key = queue},
      delivery_mode = 2,
      delivery_tag = string.format('%s/%s/%.6f', id, part, time),
      priority = 0,
    },
  })
  if redis.call(place == 'first' and 'RPUSH' or 'LPUSH', queue, message) == 1 then
    redis.call('HSET', K.demand, priority .. ':' .. fold(unit), time)
    redis.call('EXPIRE', K.demand, K.demand_seconds)
  end
end
