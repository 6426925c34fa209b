-- The newest entries of an index, for each unit.
-- Uses: _groups
-- KEYS: the index
-- ARGV: a folded unit or '' for all, the most for each, the "time id" that they must come before or ''
local found = {}
for _, unit in ipairs(ARGV[1] == '' and groups_in(KEYS[1]) or {ARGV[1]}) do
  local from = '(' .. unit .. (ARGV[3] == '' and '!' or ' ' .. ARGV[3])
  for _, entry in ipairs(redis.call('ZREVRANGEBYLEX', KEYS[1], from, '[' .. unit .. ' ', 'LIMIT', 0, ARGV[2])) do
    found[#found + 1] = entry
  end
end
return found
