-- A packed hash is its fields and values in order, each prefixed with its length and a colon.
local function unpack_hash(packed)
  local parts, offset = {}, 1
  while offset <= #packed do
    local colon = string.find(packed, ':', offset, true)
    local last = colon + tonumber(string.sub(packed, offset, colon - 1))
    parts[#parts + 1] = string.sub(packed, colon + 1, last)
    offset = last + 1
  end
  return parts
end

local function is_hash_equal(key, packed)
  local parts = unpack_hash(packed)
  if redis.pcall('HLEN', key) ~= #parts / 2 then return false end
  for i = 1, #parts, 2 do
    if redis.call('hGET', key, parts[i]) ~= parts[i + 1] then return false end
  end
  return true
end
