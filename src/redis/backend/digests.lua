-- Sets `strings` to the digests of the keys' values. A key of another type gets an error, which equals no digest.
local strings = {}
for i, key in ipairs(KEYS) do
  local digest = redis.pcall('DIGEST', key)
  if type(digest) == 'table' and not digest.err:find('WRONGTYPE') then return digest end
  strings[i] = digest
end
