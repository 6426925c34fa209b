-- Keeps what a batch decoded, so that a part which runs again goes on from there, and logs its segments.
-- ARGV: the lease, the share of the job that this part has done, 1 if the device is done with the job,
--       the first piece's number, the number of pieces, their values as JSON with commas between, the segments or '',
--       the model that decoded them
-- Returns 'kept', 'ended', 'lost', or 'behind' if Redis has lost earlier pieces in a crash or a failover.
local lease = cjson.decode(ARGV[1])
local id, record = lease.job_id, K.record .. lease.job_id
if has_ended(id) then return 'ended' end
if not has_lease(lease) then return 'lost' end
local pieces, share, progress, unit = unpack(redis.call(
  'HMGET', record, field_of(lease, 'pieces'), field_of(lease, 'share'), 'progress', 'unit'))
if tonumber(pieces or 0) < tonumber(ARGV[4]) then return 'behind' end
if tonumber(pieces or 0) == tonumber(ARGV[4]) then
  local before = pieces and redis.call('HGET', K.parts .. id, lease.part)
  redis.call('HSET', K.parts .. id, lease.part, before and before .. ',' .. ARGV[6] or ARGV[6])
  if ARGV[7] ~= '' then redis.call('XADD', K.log .. id, '*', 'part', lease.part, 'segments', ARGV[7]) end
  redis.call('HSET', record, field_of(lease, 'pieces'), ARGV[4] + ARGV[5], field_of(lease, 'share'), ARGV[2],
    'progress', math.min(0.999, (progress or 0) + math.max(0, ARGV[2] - (share or 0))),
    'model ' .. fold(unit) .. ' ' .. ARGV[8], 1)
end
if ARGV[3] == '1' then redis.call('SADD', K.finishing, id) end
return 'kept'
