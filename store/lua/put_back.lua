-- Puts parts back unfinished, each at the head of its queue. With a delay, a lease runs on with no holder, and
-- recovery sends its part when that ends.
-- Uses: _record, _messages
-- ARGV: for each part its lease, seconds of delay, 1 to take back its try, 1 to count a strike, what it waits for or '',
--       the time spent as JSON or '', another unit to send it to or '', its seconds of the device or ''
local function put_back(lease, seconds, refund, strike, activity, own_spent, other_unit, device_seconds)
  lease = cjson.decode(lease)
  local id, record = lease.job_id, K.record .. lease.job_id
  redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
  if not has_lease(lease) then return end
  drop_lease(lease)
  if not has_ended(id) then
    local unit, created, spent, progress = unpack(redis.call('HMGET', record, 'unit', 'created', 'spent', 'progress'))
    note_if_waiting(id)
    add_costs(id, unit, spent, own_spent, '')
    count_device_time(id, unit, device_seconds)
    redis.call('HSET', record, 'activity', activity, 'activity_progress', '')
    redis.call('HINCRBY', record, field_of(lease, 'strikes'), strike)
    local tries = redis.call('HINCRBY', record, field_of(lease, 'tries'), 0 - refund)
    if tries == 0 and lease.part == 0 and not progress then redis.call('HDEL', record, 'started', 'worker') end
    if other_unit ~= '' then move_job(id, created, unit, other_unit) end
  end
  if tonumber(seconds) > 0 then
    redis.call('ZADD', K.leases, now() + seconds, name_of(lease))
  else
    queue_part(id, lease.part, 'first')
    redis.call('DEL', K.shared_demand)
  end
end

for index = 1, #ARGV, 8 do
  put_back(unpack(ARGV, index, index + 7))
  -- A message's tag has the time, and tags must sort as their messages lie in the queue.
  clock = now() + 2e-6
end
