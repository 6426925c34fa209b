-- Puts a part back unfinished, at the head of its queue. With a delay, its lease runs on with no holder, and
-- recovery sends it when that ends.
-- Uses: _record, _messages
-- ARGV: the lease, seconds of delay, 1 to take back its try, 1 to count a strike, what it waits for or '',
--       the time spent as JSON or '', another unit to send it to or '', its seconds of the device or ''
local lease = cjson.decode(ARGV[1])
local id, record = lease.job_id, K.record .. lease.job_id
redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
if not has_lease(lease) then return end
drop_lease(lease)
if not has_ended(id) then
  local unit, created, spent, progress = unpack(redis.call('HMGET', record, 'unit', 'created', 'spent', 'progress'))
  note_if_waiting(id)
  add_costs(id, unit, spent, ARGV[6], '')
  count_device_time(id, unit, ARGV[8])
  redis.call('HSET', record, 'activity', ARGV[5], 'activity_progress', '')
  redis.call('HINCRBY', record, field_of(lease, 'strikes'), ARGV[4])
  local tries = redis.call('HINCRBY', record, field_of(lease, 'tries'), 0 - ARGV[3])
  if tries == 0 and lease.part == 0 and not progress then redis.call('HDEL', record, 'started', 'worker') end
  if ARGV[7] ~= '' then move_job(id, created, unit, ARGV[7]) end
end
if tonumber(ARGV[2]) > 0 then
  redis.call('ZADD', K.leases, now() + ARGV[2], name_of(lease))
else
  queue_part(id, lease.part, 'first')
  redis.call('DEL', K.shared_demand)
end
