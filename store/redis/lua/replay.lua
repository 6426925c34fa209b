-- Runs commands that a full Redis has refused. full_memory.py puts two things before this file: the write that lifts
-- the memory check, and `scripts`, a table with a function for each digest that an EVALSHA among the commands names.
-- ARGV:
--   ...  for each command: its number of words, and then the words
-- Returns each command's reply, or its error.

local replies, at = {}, 1
while at <= #ARGV do
  local first, last = at + 1, at + ARGV[at]
  local reply
  if ARGV[first] == 'EVALSHA' then
    local last_key = first + 2 + ARGV[first + 2]
    reply = scripts[ARGV[first + 1]]({unpack(ARGV, first + 3, last_key)}, {unpack(ARGV, last_key + 1, last)})
  else
    reply = redis.pcall(unpack(ARGV, first, last))
  end
  replies[#replies + 1] = reply or false
  at = last + 1
end
return replies
