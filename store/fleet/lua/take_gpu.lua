-- Takes the lease to load on a GPU. The lease is valid while its holder is a running worker's child, so it needs no
-- renewal, which a load that holds the GIL could prevent.
-- KEYS:
--   lease  the GPU's lease
-- ARGV:
--   taker  "worker id/process id"
-- Returns 1, or 0 if another child has the lease.
-- Uses: _presence

local lease = KEYS[1]
local taker = ARGV[1]
local holder = redis.call('GET', lease)
if holder and holder ~= taker and is_child_alive(holder) then return 0 end
redis.call('SET', lease, taker, 'EX', 86400)
return 1
