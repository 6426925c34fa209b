-- KEYS: record, log
-- ARGV: part, token, progress, the first piece's number, then each piece's segments as JSON or ''
-- Returns 0 when the work is no longer wanted.
local record, logged_field = KEYS[1], 'part:' .. ARGV[1] .. ':logged'
if not holds(record, ARGV[1], ARGV[2]) or has_ended(record) then return 0 end
-- A part that runs again repeats its pieces, and a reader must not get them twice.
local logged = tonumber(redis.call('HGET', record, logged_field) or 0)
for index = 5, #ARGV do
  local piece = ARGV[4] + index - 5
  if piece >= logged then
    if ARGV[index] ~= '' then redis.call('XADD', KEYS[2], '*', 'segments', ARGV[index]) end
    redis.call('HSET', record, logged_field, piece + 1, 'progress', ARGV[3])
  end
end
return 1
