-- Notes when a load should be over, or was. Other workers leave the unit's jobs to it until then.
-- ARGV: the folded unit, the seconds that its load has yet to take; once it is over, the seconds that it took and
--       the priority of the job that it was for
redis.call('HSET', K.demand, 'loaded:' .. ARGV[1], now() + ARGV[2])
if ARGV[3] then
  redis.call('HSET', K.demand, 'load:' .. ARGV[1], ARGV[3], 'served:' .. ARGV[4] .. ':' .. ARGV[1], now())
end
redis.call('EXPIRE', K.demand, K.demand_seconds)
