-- Saves the values that a part has decoded, so that it resumes from there if it runs again, and logs its segments.
-- ARGV:
--   lease_json    the lease
--   new_share     the fraction of the whole job that this part has done
--   is_finishing  1 if the job needs the device no more
--   first_piece   the number of the first piece in this report
--   piece_count   the number of pieces in this report
--   values        the pieces' values as JSON, separated by commas
--   segments      a JSON list to stream, or ''
--   model         the model that decoded the pieces
--   used_json     the usage that the pieces add, or ''
-- Returns 'kept', 'ended', 'lost', or 'behind' if Redis has lost earlier pieces in a crash or a failover.
-- Uses: _leases, _state, _units

local lease_json, new_share, is_finishing, first_piece, piece_count, values, segments, model, used_json = unpack(ARGV)
local lease = cjson.decode(lease_json)
local id = lease.job_id
local record = K.record .. lease.job_id
if has_ended(id) then return 'ended' end
if not has_lease(lease) then return 'lost' end
local pieces, share, progress, unit = unpack(redis.call(
  'HMGET', record, part_field(lease.part, 'pieces'), part_field(lease.part, 'share'), 'progress', 'unit'))
if tonumber(pieces or 0) < tonumber(first_piece) then return 'behind' end
-- Save the pieces only if they come next. If more are saved already, this report is a repeat and is ignored.
if tonumber(pieces or 0) == tonumber(first_piece) then
  local saved = pieces and redis.call('HGET', K.parts .. id, lease.part)
  redis.call('HSET', K.parts .. id, lease.part, saved and saved .. ',' .. values or values)
  if segments ~= '' then redis.call('XADD', K.log .. id, '*', 'part', lease.part, 'segments', segments) end
  redis.call('HSET', record, part_field(lease.part, 'pieces'), first_piece + piece_count,
    part_field(lease.part, 'share'), new_share,
    'progress', math.min(0.999, (progress or 0) + math.max(0, new_share - (share or 0))),
    'model ' .. fold_unit(unit) .. ' ' .. model, 1)
  if used_json ~= '' then
    local used = cjson.decode(redis.call('HGET', record, 'used') or '{}')
    for name, amount in pairs(cjson.decode(used_json)) do used[name] = (used[name] or 0) + amount end
    redis.call('HSET', record, 'used', cjson.encode(used))
  end
end
if is_finishing == '1' then redis.call('SADD', K.finishing, id) end
return 'kept'
