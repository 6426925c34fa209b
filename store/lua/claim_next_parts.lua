-- Leases a long job's next parts, with no message.
-- Uses: _record, _messages, _claim
-- ARGV: a lease with no part yet, the terms, the most parts to take, 1 if an idle worker should still come to help
-- Returns a JSON list of what `claim` gives.
local terms = cjson.decode(ARGV[2])
return claim_many(ARGV[1], tonumber(ARGV[3]), function(lease) return claim(lease, terms, ARGV[4] == '1') end)
