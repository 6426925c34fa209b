-- The lease lasts while its holder is its worker's child and that worker is present. So the parent's heartbeat
-- renews it, however long a load holds the child's interpreter.
-- Uses: _presence
-- KEYS: the card's lease
-- ARGV: "worker id/process id"
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] and is_alive(holder) then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', 86400)
return 1
