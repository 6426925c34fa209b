-- Leases a long job's next parts directly, without messages. Other keys that have jobs in the same queue take turns
-- with it, so some of the claims may be theirs.
-- ARGV:
--   template_json   a lease that names the job, with part -1
--   terms_json      the terms of the claim, from `Leases`
--   max_parts       how many parts to take at most
--   helpers_wanted  1 if idle workers should still come to help
-- Returns a JSON list of what `claim` returns.
-- Uses: _claim, _leases, _messages, _units

local template_json, terms_json, max_parts, helpers_wanted = unpack(ARGV)
local terms = cjson.decode(terms_json)
local id = cjson.decode(template_json).job_id
local owner, unit, priority, turn_of = unpack(redis.call('HMGET', K.record .. id, 'owner', 'unit', 'priority', 'turn_of'))
owner = owner or ''
turn_of = turn_of or owner

-- The first waiting part of each other key, by the key's name. Round robin keeps those near the queue's head.
local function first_of_other_keys()
  local MAX_SEARCHED = 100
  local first = {}
  local queue = unit and queue_name(unit, priority)
  if not queue or redis.call('HLEN', K.round_robin .. queue) < 2 then return first end
  local tags = redis.call('ZRANGEBYLEX', K.sent, '[' .. queue .. ' ', '(' .. queue .. '!', 'LIMIT', 0, MAX_SEARCHED)
  for _, tag in ipairs(tags) do
    local job_id, part = string.match(tag, '^%S+ %d+ (.*)/(%d+)$')
    local key, task, tries = unpack(redis.call('HMGET', K.record .. job_id, 'owner', 'task', part_field(part, 'tries')))
    key = key or ''
    -- A part with a failed try must run alone, since it may crash the worker again.
    if key ~= owner and not first[key] and tries == '0' then
      first[key] = {job_id = job_id, part = tonumber(part), tag = tag, task = task}
    end
  end
  return first
end

-- The key whose turn comes next, in the order of the names.
local function next_key(waiting)
  local names = {owner}
  for name in pairs(waiting) do names[#names + 1] = name end
  table.sort(names)
  for _, name in ipairs(names) do
    if name > turn_of then return name end
  end
  return names[1]
end

local waiting = first_of_other_keys()

local function claim_one(lease)
  -- A repeated call gets the same part as the first time.
  local earlier_claim = redis.call('HGET', K.worker_leases .. lease.worker_id, lease.token)
  if earlier_claim then return claim(cjson.decode(earlier_claim), terms, helpers_wanted == '1') end
  turn_of = next_key(waiting)
  local other = waiting[turn_of]
  if not other then return claim(lease, terms, helpers_wanted == '1') end
  withdraw_message(other.tag, other.task)
  lease.job_id, lease.part = other.job_id, other.part
  local claimed = claim(lease, terms)
  waiting = first_of_other_keys()
  return claimed
end

local claims = claim_many(template_json, tonumber(max_parts), claim_one)
if unit then redis.call('HSET', K.record .. id, 'turn_of', turn_of) end
return claims
