-- Counts one utterance of a dictation as one job in its key's usage. The dictation's real jobs overlap, so they count
-- only their device time.
-- KEYS:
--   marker  set once the utterance is counted, so that a repeated call adds nothing
-- ARGV:
--   owner    the key's name, or ''
--   unit     the recogniser
--   seconds  the utterance's length
-- Returns nothing.
-- Uses: _usage

local marker = KEYS[1]
local owner, unit, seconds = unpack(ARGV)
if redis.call('SET', marker, 1, 'NX', 'EX', 60) then
  add_usage(owner, unit, 'jobs', 1)
  add_usage(owner, unit, 'audio_seconds', seconds)
end
