-- Reading a sorted set whose members are grouped by their first word, such as a unit or a queue. A range ends at '!'
-- because that character sorts just after the space.

-- Lists the groups, with one read for each.
local function groups_in(key)
  local groups, from = {}, '-'
  while true do
    local first = redis.call('ZRANGEBYLEX', key, from, '+', 'LIMIT', 0, 1)[1]
    if not first then return groups end
    groups[#groups + 1] = string.match(first, '^%S+')
    from = '[' .. groups[#groups] .. '!'
  end
end

local function first_in_group(key, group, max_members)
  return redis.call('ZRANGEBYLEX', key, '[' .. group .. ' ', '(' .. group .. '!', 'LIMIT', 0, max_members)
end
