-- The newest entries of an index, for each unit.
-- Uses: _groups
-- ARGV: the index, a folded unit or '' for all, the most for each
local key, found = K.index .. ARGV[1], {}
for _, unit in ipairs(ARGV[2] == '' and groups_in(key) or {ARGV[2]}) do
  for _, entry in ipairs(redis.call('ZREVRANGEBYLEX', key, '(' .. unit .. '!', '[' .. unit .. ' ', 'LIMIT', 0, ARGV[3])) do
    found[#found + 1] = entry
  end
end
return found
