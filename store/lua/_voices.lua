-- A voice's hash and its field there. A key's voice goes by the key's name, a line break, and its own folded name.
local function place_of_voice(name)
  local owner, own = string.match(name, '^([^\n]*)\n(.*)$')
  if owner then return K.voices .. ':' .. owner, own end
  return K.voices, name
end

local function read_voice(name)
  local text = redis.call('HGET', place_of_voice(name))
  return text and cjson.decode(text)
end

local function is_current(name, id)
  local voice = read_voice(name)
  return voice and voice.id == id
end

-- Makes a generation's reference due, with all that was derived from it. Returns those files.
local function discard(voice)
  local files = {voice.reference}
  for _, entry in ipairs(redis.call('HVALS', K.speakers .. voice.id)) do files[#files + 1] = cjson.decode(entry).url end
  for _, url in ipairs(files) do redis.call('ZADD', K.uploads, now(), url) end
  redis.call('DEL', K.speakers .. voice.id)
  return files
end

-- Marks an entry as used now, which postpones its expiry, and drops holders that have died.
local function note_use(id, model, entry, seconds)
  for holder in pairs(entry.holders) do
    if not is_alive(holder) then entry.holders[holder] = nil end
  end
  entry.last_used = now()
  redis.call('HSET', K.speakers .. id, model, cjson.encode(entry))
  redis.call('EXPIRE', K.speakers .. id, seconds)
  redis.call('ZADD', K.uploads, now() + seconds, entry.url)
end
