-- Reads many jobs' states and progress.
-- ARGV:
--   only_owner  a key's name, or '' for any key's jobs
--   ...         job ids
-- Returns a JSON list with [state, progress] for each job. The state is null if the job is unknown or another key's.

local only_owner = ARGV[1]
local states = {}
for index = 2, #ARGV do
  local state, progress, owner = unpack(redis.call('HMGET', K.record .. ARGV[index], 'state', 'progress', 'owner'))
  local is_visible = state and (only_owner == '' or only_owner == owner)
  states[index - 1] = is_visible and '["' .. state .. '",' .. (progress or '0') .. ']' or '[null,0]'
end
return '[' .. table.concat(states, ',') .. ']'
