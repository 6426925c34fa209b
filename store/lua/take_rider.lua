-- Uses: _record, _messages, _claim, _riders, _presence
-- KEYS: one unit's queues, in the order to read them
-- ARGV: the unit, a lease with no job yet, the terms, the worker's stages once it has the job or ''
local lease = cjson.decode(ARGV[2])
local claimed = take_rider(KEYS, ARGV[1], lease, cjson.decode(ARGV[3]))
if claimed then show_stages(lease.worker_id, ARGV[4]) end
return claimed
