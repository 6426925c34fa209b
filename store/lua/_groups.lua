-- The distinct first words of a sorted set's members, at one read for each.
local function groups_in(key)
  local groups, from = {}, '-'
  while true do
    local first = redis.call('ZRANGEBYLEX', key, from, '+', 'LIMIT', 0, 1)[1]
    if not first then return groups end
    groups[#groups + 1] = string.match(first, '^%S+')
    from = '[' .. groups[#groups] .. '!'
  end
end

local function oldest_of(key, group, most)
  return redis.call('ZRANGEBYLEX', key, '[' .. group .. ' ', '(' .. group .. '!', 'LIMIT', 0, most)
end
