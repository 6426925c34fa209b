-- ARGV: a key's name, or '' for any key's jobs, then job ids
-- Returns JSON: each job's state and progress. The state is null if there is no such job.
local states = {}
for index = 2, #ARGV do
  local fields = redis.call('HMGET', K.record .. ARGV[index], 'state', 'progress', 'owner')
  local is_visible = fields[1] and (ARGV[1] == '' or ARGV[1] == fields[3])
  states[index - 1] = is_visible and '["' .. fields[1] .. '",' .. (fields[2] or '0') .. ']' or '[null,0]'
end
return '[' .. table.concat(states, ',') .. ']'
