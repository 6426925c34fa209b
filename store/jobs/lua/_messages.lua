-- Writing Celery messages straight into the queues, and taking them out again. A message's delivery tag is "queue
-- position job/part", so tags sort in queue order. `K.sent` keeps the tags, so that a lost message is noticed.
-- Uses: _clock, _indexes, _leases, _state, _units

-- Builds the message that wakes a worker for a part: Celery's protocol 2, in kombu's envelope. The request stays in
-- the record.
local function build_message(tag, task)
  local queue, id, part = string.match(tag, '^(%S+) %d+ (.*)/(-?%d+)$')
  local quoted = cjson.encode(id)
  -- The JSON is built by hand because cjson has no fixed key order. A message is found in its queue by its exact bytes,
  -- so one tag must always give the same message.
  return '{"body":"[[], {}, {}]","content-type":"application/json","content-encoding":"utf-8",'
    .. '"headers":{"lang":"py","task":' .. cjson.encode(task) .. ',"id":' .. quoted .. ',"root_id":' .. quoted
    .. ',"' .. K.format_header .. '":' .. K.format .. ',"' .. K.part_header .. '":' .. part .. '},'
    .. '"properties":{"correlation_id":' .. quoted .. ',"delivery_info":{"exchange":"","routing_key":"' .. queue
    .. '"},"delivery_mode":2,"delivery_tag":' .. cjson.encode(tag) .. ',"priority":0}}'
end

-- Pushes a message to the 'first' or 'last' `place` in its queue. Returns the message's tag.
local function send_message(id, part, task, unit, priority, place)
  local queue = queue_name(unit, priority)
  local microseconds = now() * 1e6
  -- Workers pop the lowest position first, from the list's right end. A 'first' message's position falls with time, and
  -- a 'last' message's rises, so that tags sort in queue order.
  local position = place == 'first' and 9e15 - microseconds or 1e16 + microseconds
  local tag = string.format('%s %017.0f %s/%d', queue, position, id, part)
  local length = redis.call(place == 'first' and 'RPUSH' or 'LPUSH', queue, build_message(tag, task))
  if length == 1 then
    redis.call('HSET', K.demand, priority .. ':' .. fold_unit(unit), now())
    redis.call('EXPIRE', K.demand, K.stale_seconds)
  end
  return tag
end

-- Queues a message in round robin between keys. Messages that share a position form one round, with one message from
-- each key. A key's new message joins the round after its last one, however long another key's backlog is. Returns
-- the message's tag.
local function send_round_robin(id, part, task, unit, priority, owner)
  local queue = queue_name(unit, priority)
  local last_positions = K.round_robin .. queue
  local from = '[' .. queue .. ' '
  local to = '(' .. queue .. '!'
  local function position_of(tag) return tag and string.match(tag, '^%S+ (%d+)') end
  if redis.call('EXISTS', last_positions) == 0 then
    if not owner then return send_message(id, part, task, unit, priority, 'last') end
    -- A queue is plain FIFO until a job with an owner arrives. From then on, jobs with no owner count as one key, ''.
    local tail = redis.call('ZREVRANGEBYLEX', K.sent, to, from, 'LIMIT', 0, 1)[1]
    redis.call('HSET', last_positions, '', position_of(tail) or '0')
  end
  local after = position_of(redis.call('ZRANGEBYLEX', K.sent, from, to, 'LIMIT', 0, 1)[1]) or '0'
  local last = redis.call('HGET', last_positions, owner or '')
  -- A key with no other open job on this unit ignores its last position, which a cancelled backlog may have left far
  -- back in the queue.
  local is_alone = owner and redis.call(
    'ZLEXCOUNT', index_key('open', owner), '[' .. fold_unit(unit) .. ' ', '(' .. fold_unit(unit) .. '!') < 2
  if last and last > after and not is_alone then after = last end
  local position = position_of(redis.call('ZRANGEBYLEX', K.sent, from .. after .. '!', to, 'LIMIT', 0, 1)[1])
  local tag = position and string.format('%s %s %s/%d', queue, position, id, part)
  local ahead = tag and redis.call('ZREVRANGEBYLEX', K.sent, '(' .. tag, from, 'LIMIT', 0, 1)[1]
  if ahead then
    local ahead_task = redis.call('HGET', K.record .. string.match(ahead, '^%S+ %d+ (.*)/'), 'task') or ''
    -- If the message ahead has just been fetched, the new message belongs at the head.
    if redis.call('LINSERT', queue, 'BEFORE', build_message(ahead, ahead_task), build_message(tag, task)) < 1 then
      redis.call('RPUSH', queue, build_message(tag, task))
    end
  else
    tag = send_message(id, part, task, unit, priority, 'last')
  end
  redis.call('HSET', last_positions, owner or '', position_of(tag))
  redis.call('EXPIRE', last_positions, K.stale_seconds)
  return tag
end

-- Queues a part at the 'first' or 'last' `place`. `priority` is optional, and overrides the job's own. A job that has
-- ended is not queued but left for any worker to publish.
local function queue_part(id, part, place, priority)
  if has_ended(id) then return redis.call('ZADD', K.unpublished, now(), id) end
  local task, unit, job_priority, owner, old_tag = unpack(redis.call(
    'HMGET', K.record .. id, 'task', 'unit', 'priority', 'owner', part_field(part, 'sent')))
  if old_tag then redis.call('ZREM', K.sent, old_tag) end
  local tag
  if place == 'last' then
    tag = send_round_robin(id, part, task, unit, priority or job_priority, owner)
  else
    tag = send_message(id, part, task, unit, priority or job_priority, place)
  end
  redis.call('HSET', K.record .. id, part_field(part, 'sent'), tag)
  redis.call('ZADD', K.sent, 0, tag)
end

-- Takes a message out of its queue, searching from the nearer end. A message beyond the search's depth stays, and the
-- worker that fetches it drops it.
local function withdraw_message(tag, task)
  local queue = string.match(tag, '^%S+')
  local message = build_message(tag, task)
  local ahead = redis.call('ZLEXCOUNT', K.sent, '[' .. queue .. ' ', '(' .. tag)
  local behind = redis.call('ZLEXCOUNT', K.sent, '(' .. tag, '(' .. queue .. '!')
  -- A message that is not in `K.sent` is an invitation (see `invite_helper`). Those go only to an empty queue, so a
  -- shallow search finds them.
  local depth = redis.call('ZREM', K.sent, tag) == 1 and 100000 or 1000
  for _, side in ipairs(ahead <= behind and {-1, 1} or {1, -1}) do
    if redis.call('LLEN', queue) <= depth then return redis.call('LREM', queue, side, message) end
    if redis.call('LPOS', queue, message, 'RANK', side, 'MAXLEN', depth) then
      return redis.call('LREM', queue, side, message)
    end
  end
end

-- Queues an invitation: a message for part -1, which lets an idle worker take a long job's next part. It is sent only
-- to an empty queue, since the helper must first read the recording up to that part. Losing it does no harm.
local function invite_helper(id, fields)
  local MAX_UNFINISHED_PARTS = 64
  local opened = tonumber(fields.parts)
  if opened >= tonumber(fields.expected or 0) or fields.last then
    if fields.invitation then withdraw_message(fields.invitation, fields.task) end
  elseif opened - (fields.finished or 0) < MAX_UNFINISHED_PARTS
    and redis.call('LLEN', queue_name(fields.unit, fields.priority)) == 0 then
    local tag = send_message(id, -1, fields.task, fields.unit, fields.priority, 'last')
    redis.call('HSET', K.record .. id, 'invitation', tag)
  end
end
