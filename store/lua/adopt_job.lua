-- Gives a bare producer's job its record. No limit holds it back, but from here on it counts.
-- ARGV: job id, then what `begin_job` takes after it
if redis.call('EXISTS', K.record .. ARGV[1]) == 0 then begin_job(unpack(ARGV)) end
