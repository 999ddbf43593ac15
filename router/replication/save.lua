-- The leader's save: changed nodes, and the feed position that the saved tree reflects.
local state, feed, tree = KEYS[1], KEYS[2], KEYS[3]
local me, position, trim_before, afresh = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
if redis.call('HGET', state, 'keeper') ~= me then
    return 0
end
-- Trimming comes first: a full Redis lets a script go on once it has begun to free memory.
redis.call('XTRIM', feed, 'MINID', trim_before)
if afresh == '1' then
    redis.call('UNLINK', tree)
end
for i = 5, #ARGV, 2 do
    if ARGV[i + 1] == '' then
        redis.call('HDEL', tree, ARGV[i])
    else
        redis.call('HSET', tree, ARGV[i], ARGV[i + 1])
    end
end
redis.call('HSET', state, 'saved', position)
for _, key in ipairs(KEYS) do
    redis.call('EXPIRE', key, 86400)
end
return 1
