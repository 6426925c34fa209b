-- A message that wakes a worker for a part: Celery's protocol 2, in kombu's envelope. It holds no request, since the
-- record has it. Its tag is "queue place job/part", and tags sort as their messages lie in the queue.
local function message_of(tag, task)
  local queue, id, part = string.match(tag, '^(%S+) %d+ (.*)/(-?%d+)$')
  local quoted = cjson.encode(id)
  -- Written out, so that the same tag always gives the same bytes to search a queue for.
  return '{"body":"[[], {}, {}]","content-type":"application/json","content-encoding":"utf-8",'
    .. '"headers":{"lang":"py","task":' .. cjson.encode(task) .. ',"id":' .. quoted .. ',"root_id":' .. quoted
    .. ',"' .. K.format_header .. '":' .. K.format .. ',"' .. K.part_header .. '":' .. part .. '},'
    .. '"properties":{"correlation_id":' .. quoted .. ',"delivery_info":{"exchange":"","routing_key":"' .. queue
    .. '"},"delivery_mode":2,"delivery_tag":' .. cjson.encode(tag) .. ',"priority":0}}'
end

-- `place` is 'first' or 'last' in the queue. Returns the message's tag.
local function send(id, part, task, unit, priority, place)
  local queue, microseconds = queue_of(unit, priority), now() * 1e6
  local tag = string.format('%s %017.0f %s/%d', queue, place == 'first' and 9e15 - microseconds or 1e16 + microseconds,
    id, part)
  if redis.call(place == 'first' and 'RPUSH' or 'LPUSH', queue, message_of(tag, task)) == 1 then
    redis.call('HSET', K.demand, priority .. ':' .. fold(unit), now())
    redis.call('EXPIRE', K.demand, K.demand_seconds)
  end
  return tag
end

-- Keys take turns in a queue. Messages that share a place are one round, and a key has one message in each. So a key's
-- next message joins the round after its last, however long another key's backlog is. Returns the message's tag.
local function send_in_turn(id, part, task, unit, priority, owner)
  local queue = queue_of(unit, priority)
  local turns, from, to = K.turns .. queue, '[' .. queue .. ' ', '(' .. queue .. '!'
  local function place_of(tag) return tag and string.match(tag, '^%S+ (%d+)') end
  if redis.call('EXISTS', turns) == 0 then
    if not owner then return send(id, part, task, unit, priority, 'last') end
    -- Jobs with no owner take turns as one key, from the first named key on.
    redis.call('HSET', turns, '', place_of(redis.call('ZREVRANGEBYLEX', K.sent, to, from, 'LIMIT', 0, 1)[1]) or '0')
  end
  local after = place_of(redis.call('ZRANGEBYLEX', K.sent, from, to, 'LIMIT', 0, 1)[1]) or '0'
  local last = redis.call('HGET', turns, owner or '')
  -- The place of a key whose other jobs have all been cancelled no longer counts.
  local is_alone = owner and redis.call('ZLEXCOUNT', index_of('open', owner), '[' .. fold(unit) .. ' ', '(' .. fold(unit) .. '!') < 2
  if last and last > after and not is_alone then after = last end
  local place = place_of(redis.call('ZRANGEBYLEX', K.sent, from .. after .. '!', to, 'LIMIT', 0, 1)[1])
  local tag = place and string.format('%s %s %s/%d', queue, place, id, part)
  local ahead = tag and redis.call('ZREVRANGEBYLEX', K.sent, '(' .. tag, from, 'LIMIT', 0, 1)[1]
  if ahead then
    local its_task = redis.call('HGET', K.record .. string.match(ahead, '^%S+ %d+ (.*)/'), 'task') or ''
    -- The message that it should follow may have been fetched just now, so that its own turn has come.
    if redis.call('LINSERT', queue, 'BEFORE', message_of(ahead, its_task), message_of(tag, task)) < 1 then
      redis.call('RPUSH', queue, message_of(tag, task))
    end
  else
    tag = send(id, part, task, unit, priority, 'last')
  end
  redis.call('HSET', turns, owner or '', place_of(tag))
  redis.call('EXPIRE', turns, K.demand_seconds)
  return tag
end

-- Queues a part, and keeps its tag so that a loss can be noticed. `priority` may overrule the job's own. A job that
-- has ended needs only to be published, which any worker can do.
local function queue_part(id, part, place, priority)
  if has_ended(id) then return redis.call('ZADD', K.unpublished, now(), id) end
  local field = 'part:' .. part .. ':sent'
  local task, unit, own, owner, before = unpack(redis.call('HMGET', K.record .. id, 'task', 'unit', 'priority', 'owner', field))
  if before then redis.call('ZREM', K.sent, before) end
  local tag = place == 'last' and send_in_turn(id, part, task, unit, priority or own, owner)
    or send(id, part, task, unit, priority or own, place)
  redis.call('HSET', K.record .. id, field, tag)
  redis.call('ZADD', K.sent, 0, tag)
end

-- Takes a message out of its queue, searching from the nearer end. One that lies deeper than the search goes is
-- dropped when a worker gets to it. An invitation has no place in `K.sent`, and is sent only to an empty queue.
local function unsend(tag, task)
  local queue, message = string.match(tag, '^%S+'), message_of(tag, task)
  local ahead = redis.call('ZLEXCOUNT', K.sent, '[' .. queue .. ' ', '(' .. tag)
  local behind = redis.call('ZLEXCOUNT', K.sent, '(' .. tag, '(' .. queue .. '!')
  local depth = redis.call('ZREM', K.sent, tag) == 1 and 100000 or 1000
  for _, side in ipairs(ahead <= behind and {-1, 1} or {1, -1}) do
    if redis.call('LLEN', queue) <= depth then return redis.call('LREM', queue, side, message) end
    if redis.call('LPOS', queue, message, 'RANK', side, 'MAXLEN', depth) then
      return redis.call('LREM', queue, side, message)
    end
  end
end

-- Offers a long job's next part to an idle worker, but only if no other job waits, since a second worker must first
-- read the recording up to that part. Losing the offer does no harm.
local function offer_next_part(id, fields)
  local opened = tonumber(fields.parts)
  if opened >= tonumber(fields.expected or 0) or fields.last then
    if fields.invitation then unsend(fields.invitation, fields.task) end
  elseif opened - (fields.finished or 0) < 64 and redis.call('LLEN', queue_of(fields.unit, fields.priority)) == 0 then
    redis.call('HSET', K.record .. id, 'invitation', send(id, -1, fields.task, fields.unit, fields.priority, 'last'))
  end
end

-- Ends every lease on a job and takes back its messages.
local function withdraw_parts(id, fields)
  for _, part in ipairs(parts_with(fields, 'tries')) do
    local lease = {job_id = id, part = part}
    local tag = fields[field_of(lease, 'sent')]
    drop_lease(lease)
    if tag then unsend(tag, fields.task) end
  end
  if fields.invitation then unsend(fields.invitation, fields.task) end
  redis.call('SREM', K.finishing, id)
  redis.call('ZREM', K.unpublished, id)
end
