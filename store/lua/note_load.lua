-- Notes when a load should be over, or was. Other workers leave the unit's jobs to it until then.
-- ARGV: the folded unit, the priority of the job that it is for,
--       the seconds that its load has yet to take, the seconds that it took or ''
redis.call('HSET', K.demand, 'loaded:' .. ARGV[1], now() + ARGV[3], 'served:' .. ARGV[2] .. ':' .. ARGV[1], now())
if ARGV[4] ~= '' then redis.call('HSET', K.demand, 'load:' .. ARGV[1], ARGV[4]) end
redis.call('EXPIRE', K.demand, K.demand_seconds)
