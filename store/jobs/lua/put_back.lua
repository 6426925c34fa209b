-- Puts unfinished parts back, each at the head of its queue. With a delay, the lease continues with no holder, and
-- recovery queues the part when it expires.
-- ARGV:
--   ...  for each part: its lease, the delay in seconds, 1 to refund its try, 1 to count a backoff, the activity to
--        show or '', its timings as JSON or '', another unit to send it to or '', and its device seconds or ''
-- Returns nothing.
-- Uses: _clock, _costs, _leases, _messages, _record, _state

local function put_back(lease_json, seconds, refund, backoff, activity, part_spent, other_unit, device_seconds)
  local lease = cjson.decode(lease_json)
  local id = lease.job_id
  local record = K.record .. lease.job_id
  redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
  if not has_lease(lease) then return end
  drop_lease(lease)
  if not has_ended(id) then
    local unit, created, spent, progress = unpack(redis.call('HMGET', record, 'unit', 'created', 'spent', 'progress'))
    mark_queued_if_unleased(id)
    add_costs(id, unit, spent, part_spent, '')
    count_device_time(id, unit, device_seconds)
    redis.call('HSET', record, 'activity', activity, 'activity_progress', '')
    redis.call('HINCRBY', record, part_field(lease.part, 'strikes'), backoff)
    local tries = redis.call('HINCRBY', record, part_field(lease.part, 'tries'), 0 - refund)
    -- A job that has done nothing yet should not look as if it had started.
    if tries == 0 and lease.part == 0 and not progress then redis.call('HDEL', record, 'started', 'worker') end
    if other_unit ~= '' then move_job(id, created, unit, other_unit) end
  end
  if tonumber(seconds) > 0 then
    redis.call('ZADD', K.leases, now() + seconds, lease_name(lease))
  else
    queue_part(id, lease.part, 'first')
    redis.call('DEL', K.shared_demand)
  end
end

for index = 1, #ARGV, 8 do
  put_back(unpack(ARGV, index, index + 7))
  -- Each part gets a later time, because a message's tag is made from the time and tags must sort in queue order.
  advance_clock(2e-6)
end
