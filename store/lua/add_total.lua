-- Adds one to a counter, and optionally logs an event.
-- ARGV: the total's field, then the event as JSON and the most events to keep, or neither
add_total(ARGV[1], 1)
if ARGV[2] then
  redis.call('XADD', K.events, 'MAXLEN', ARGV[3], '*', 'event', ARGV[2])
  redis.call('EXPIRE', K.events, K.demand_seconds)
end
