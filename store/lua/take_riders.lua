-- Leases the oldest waiting jobs of a unit.
-- Uses: _record, _messages, _claim, _riders
-- KEYS: one unit's queues, in the order to read them
-- ARGV: a lease with no job yet, the terms, the most jobs to take, the unit
-- Returns a JSON list of what `claim` gives.
local terms = cjson.decode(ARGV[2])
return claim_many(ARGV[1], tonumber(ARGV[3]), function(lease) return take_rider(KEYS, ARGV[4], lease, terms) end)
