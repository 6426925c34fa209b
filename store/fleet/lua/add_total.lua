-- Adds one to one of the fleet's totals, and optionally logs an event.
-- ARGV:
--   field       the total's name
--   event_json  optional, the event
--   max_events  with an event, how many to keep
-- Returns nothing.
-- Uses: _counters

local field, event_json, max_events = unpack(ARGV)
add_total(field, 1)
if event_json then
  redis.call('XADD', K.events, 'MAXLEN', max_events, '*', 'event', event_json)
  redis.call('EXPIRE', K.events, K.stale_seconds)
end
