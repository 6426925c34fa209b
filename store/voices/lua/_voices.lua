-- Enrolled voices and their speaker cache entries. A voice's `name` is its folded name, after its owner's name and a
-- line break if it has an owner.
-- Uses: _clock, _presence

-- Returns the hash that holds a voice, and the voice's field in it.
local function voice_location(name)
  local owner, bare_name = string.match(name, '^([^\n]*)\n(.*)$')
  if owner then return K.voices .. ':' .. owner, bare_name end
  return K.voices, name
end

local function read_voice(name)
  local text = redis.call('HGET', voice_location(name))
  return text and cjson.decode(text)
end

local function is_current_voice(name, id)
  local voice = read_voice(name)
  return voice and voice.id == id
end

-- Schedules the deletion of a generation's reference recording and its cached speaker files. Returns their URLs.
local function discard_generation(voice)
  local files = {voice.reference}
  for _, entry in ipairs(redis.call('HVALS', K.speakers .. voice.id)) do
    files[#files + 1] = cjson.decode(entry).url
  end
  for _, url in ipairs(files) do redis.call('ZADD', K.uploads, now(), url) end
  redis.call('DEL', K.speakers .. voice.id)
  return files
end

-- Marks a speaker cache entry as used now, which postpones its expiry, and drops any holders that have died.
local function note_speaker_use(id, model, entry, seconds)
  for holder in pairs(entry.holders) do
    if not is_child_alive(holder) then entry.holders[holder] = nil end
  end
  entry.last_used = now()
  redis.call('HSET', K.speakers .. id, model, cjson.encode(entry))
  redis.call('EXPIRE', K.speakers .. id, seconds)
  redis.call('ZADD', K.uploads, now() + seconds, entry.url)
end
