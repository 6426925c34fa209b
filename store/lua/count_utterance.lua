-- Counts one utterance of a dictation as a job. Its own jobs count only their device time, since they overlap.
-- KEYS: a mark that this utterance is counted
-- ARGV: the key's name or '', the unit, the utterance's seconds
if redis.call('SET', KEYS[1], 1, 'NX', 'EX', 60) then
  add_usage(ARGV[1], ARGV[2], 'jobs', 1)
  add_usage(ARGV[1], ARGV[2], 'audio_seconds', ARGV[3])
end
