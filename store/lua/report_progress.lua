-- ARGV: the lease, progress, 1 if these are its last pieces, the first one's number, then each one's segments or ''
-- Returns 0 when the work is no longer wanted.
local lease = cjson.decode(ARGV[1])
local id, record = lease.job_id, K.record .. lease.job_id
if not holds(lease) or has_ended(id) then return 0 end
-- A part that runs again repeats its pieces, and a reader must not get them twice.
local logged = tonumber(redis.call('HGET', record, field_of(lease, 'logged')) or 0)
for index = 5, #ARGV do
  local piece = ARGV[4] + index - 5
  if piece >= logged then
    if ARGV[index] ~= '' then redis.call('XADD', K.log .. id, '*', 'segments', ARGV[index]) end
    redis.call('HSET', record, field_of(lease, 'logged'), piece + 1, 'progress', ARGV[2])
  end
end
if ARGV[3] == '1' then redis.call('SADD', K.finishing, id) end
return 1
