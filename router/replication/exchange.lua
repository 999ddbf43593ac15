-- One gateway's turn: publish its changes and load, and collect everyone else's.
local state, feed, loads = KEYS[1], KEYS[2], KEYS[3]
local me, changes, load, lease, cursor = ARGV[1], ARGV[2], ARGV[3], ARGV[4], tonumber(ARGV[5])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- The epoch differs once Redis has lost its data, and feed positions mean nothing across that.
if redis.call('HSETNX', state, 'epoch', me .. now) == 1 then
    redis.call('DEL', feed)
end

-- Entries are numbered without holes, so a reader can tell when it has missed some.
if changes ~= '' then
    local number = redis.call('HINCRBY', state, 'head', 1)
    redis.call('XADD', feed, 'MAXLEN', '~', 10000, number .. '-0', me, changes)
end

-- One gateway at a time, the leader, saves the tree. In the stored format it is `keeper`.
local epoch, head, leader, leads_until =
    unpack(redis.call('HMGET', state, 'epoch', 'head', 'keeper', 'kept_until'))
if leader == me or tonumber(leads_until or 0) < now then
    leader = me
    redis.call('HSET', state, 'keeper', me, 'kept_until', now + lease)
end

redis.call('HSET', loads, me, struct.pack('>d', now + lease) .. load)
redis.call('PEXPIRE', loads, lease)
local others, all = {}, redis.call('HGETALL', loads)
for i = 1, #all, 2 do
    if struct.unpack('>d', all[i + 1]) < now then
        redis.call('HDEL', loads, all[i])
    elseif all[i] ~= me then
        table.insert(others, {all[i], string.sub(all[i + 1], 9)})
    end
end

local entries = redis.call('XRANGE', feed, (cursor + 1) .. '-0', '+', 'COUNT', 200)
local first = entries[1] and tonumber(string.match(entries[1][1], '%d+')) or (head or 0) + 1
local news = {}
for _, entry in ipairs(entries) do
    if entry[2][1] ~= me then
        table.insert(news, entry[2])
    end
end
return {epoch, leader == me and 1 or 0, first, #entries, news, others}
