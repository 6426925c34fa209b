-- Records when a unit's load is expected to end, or has ended. Until then, other workers leave the unit's jobs to the
-- worker that loads it.
-- ARGV:
--   unit          the folded unit
--   seconds_left  the time that the load has yet to take
--   load_seconds  only once it has ended, the time that it took
--   priority      only once it has ended, the priority of the job that it was for
-- Returns nothing.
-- Uses: _clock

local unit, seconds_left, load_seconds, priority = unpack(ARGV)
redis.call('HSET', K.demand, 'loaded:' .. unit, now() + seconds_left)
if load_seconds then
  redis.call('HSET', K.demand, 'load:' .. unit, load_seconds, 'served:' .. priority .. ':' .. unit, now())
end
redis.call('EXPIRE', K.demand, K.stale_seconds)
