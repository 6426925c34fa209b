-- Takes the lease to load on a GPU. It is valid while its holder is the child of a present worker, so it needs no
-- renewal by the child, whose interpreter a load may block.
-- Uses: _presence
-- KEYS: the GPU's lease
-- ARGV: "worker id/process id"
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] and is_alive(holder) then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', 86400)
return 1
