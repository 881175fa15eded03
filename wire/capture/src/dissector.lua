-- A Wireshark dissector for Gen-Z 1.1 packets in Ethernet frames. `genz dissector` writes it.
-- Packets whose genz.layout is "project" have bodies that the genz project defined; they are not Gen-Z's.

---@alias Section {[1]: integer, [2]: string?} its bytes (0 takes what len leaves), and the flag that announces it
---@alias Slice integer[] its section, its first bit there, its width, and which bit of the field it starts with
---@alias Field {[1]: string, [2]: Slice[]}
---@alias Format {layout: string, sections: Section[], fields: Field[]}
---@alias Packet {bytes: string, format: Format, starts: table<integer, integer>, rest: integer, padding: integer}

-- luacheck: read globals base DissectorTable expert Proto ProtoExpert ProtoField UInt64
-- luacheck: read globals ACKED ETHERTYPE FIELDS FORMATS NAMES RAW SUBTYPE UNKNOWN_FLAGS VERSION

--[[FORMATS]]

local MULTICAST, SHORTEST, LONGEST, MOST_PAYLOAD = 0x16, 16, 504, 256
local BAD, GOOD = 0, 1

local genz = Proto("genz", "Gen-Z")
local own = {
    version = ProtoField.uint8("genz.version", "Framing version"),
    format = ProtoField.string("genz.format", "Format"),
    layout = ProtoField.string("genz.layout", "Layout"),
    error = ProtoField.string("genz.error", "Error"),
    pcrc = ProtoField.uint8("genz.pcrc.status", "pcrc status", base.DEC, {[BAD] = "Bad", [GOOD] = "Good"}),
    ecrc = ProtoField.uint8("genz.ecrc.status", "ecrc status", base.DEC, {[BAD] = "Bad", [GOOD] = "Good"}),
}
local damaged = ProtoExpert.new("genz.damaged", "Damaged packet", expert.group.MALFORMED, expert.severity.ERROR)

local declared = {}
for _, field in pairs(own) do
    table.insert(declared, field)
end
for name, field in pairs(FIELDS) do
    if field.style == "bytes" or field.style == "padding" then
        field.proto = ProtoField.bytes("genz." .. name, name)
    elseif field.style == "widest" then
        field.proto = ProtoField.string("genz." .. name, name)
    elseif field.style == "wide" then
        field.proto = ProtoField.uint64("genz." .. name, name, base.HEX)
    else
        field.proto = ProtoField.uint32("genz." .. name, name, base.DEC, field.words)
    end
    table.insert(declared, field.proto)
end
genz.fields = declared
genz.experts = {damaged}

--- Divides a reflected CRC's state by x, `bits` times.
---@param state integer
---@param bits integer
---@param polynomial integer
---@return integer
local function shift(state, bits, polynomial)
    for _ = 1, bits do
        state = bit.bxor(bit.rshift(state, 1), state % 2 * polynomial)
    end
    return state
end

local ECRC_TABLE = {}
for byte = 0, 255 do
    ECRC_TABLE[byte] = shift(byte, 8, 0xaf23da)
end

---@param bytes string
---@param count integer
---@return integer
local function ecrc(bytes, count)
    local state = 0xffffff
    for at = 1, count do
        state = bit.bxor(bit.rshift(state, 8), ECRC_TABLE[bit.bxor(state % 256, bytes:byte(at))])
    end
    return bit.bxor(state, 0xffffff)
end

--- Up to 32 bits, least significant first. Arithmetic, because the bit library is signed.
---@param bytes string
---@param at integer
---@param width integer
---@return integer
local function bits(bytes, at, width)
    local value = 0
    for index = math.ceil((at + width) / 8), math.floor(at / 8) + 1, -1 do
        value = value * 256 + bytes:byte(index)
    end
    return math.floor(value / 2 ^ (at % 8) % 2 ^ width)
end

--- The first bit and the width of a slice, if it is present and was captured.
---@param packet Packet
---@param style string
---@param slice Slice
---@return integer?, integer?
local function position(packet, style, slice)
    local start = packet.starts[slice[1]]
    if not start then
        return nil
    end
    local at, width = 8 * start + slice[2], slice[3]
    if style == "padding" then
        at, width = at + 8 * (packet.rest - packet.padding), 8 * packet.padding
    elseif width == 0 then
        width = 8 * (packet.rest - packet.padding)
    end
    if at + width > 8 * #packet.bytes then
        return nil
    end
    return at, width
end

--- A field's low and high 32 bits, and the first and last bit that it touches.
---@param packet Packet
---@param field Field
---@return integer?, integer?, integer?, integer?
local function read(packet, field)
    local style, low, high, first, last = FIELDS[field[1]].style, 0, 0, math.huge, 0
    for _, slice in ipairs(field[2]) do
        local at, width = position(packet, style, slice)
        if not at then
            return nil
        end
        first, last = math.min(first, at), math.max(last, at + width)
        if slice[4] >= 32 then
            high = math.floor(high + bits(packet.bytes, at, width) * 2 ^ (slice[4] - 32))
        elseif width <= 32 then
            low = math.floor(low + bits(packet.bytes, at, width) * 2 ^ slice[4])
        end
    end
    return low, high, first, last
end

--- The same, by the field's name.
---@param packet Packet
---@param name string
---@return integer?, integer?, integer?, integer?
local function find(packet, name)
    for _, field in ipairs(packet.format.fields) do
        if field[1] == name then
            return read(packet, field)
        end
    end
end

---@param packet Packet
---@param name string
---@return integer?
local function get(packet, name)
    return (find(packet, name))
end

--- Finds the sections of a packet of `size` bytes. Gives the kind of error, if they do not fit.
---@param packet Packet
---@param size integer
---@return string?
local function place(packet, size)
    for _, flag in ipairs(UNKNOWN_FLAGS) do
        if (get(packet, flag) or 0) ~= 0 then
            return "unsupported"
        end
    end
    local sections, at = packet.format.sections, 12
    ---@param section Section
    ---@return boolean
    local function present(section)
        return not section[2] or get(packet, section[2]) == 1
    end
    for index, section in ipairs(sections) do
        if present(section) then
            local length = section[1]
            if length == 0 then
                length = size - at
                for later = index + 1, #sections do
                    length = length - (present(sections[later]) and sections[later][1] or 0)
                end
                if length < 0 or length > MOST_PAYLOAD and packet.format.has_payload then
                    return "malformed"
                end
                packet.rest = length
            end
            if index < #sections and at + length + 4 > size or index == #sections and at + length ~= size then
                return "malformed"
            end
            packet.starts[index + 1], at = at, at + length
        end
    end
    local padding = get(packet, "padcnt") or 0
    if padding > packet.rest then
        return "malformed"
    end
    packet.padding = padding
end

for _, format in pairs(FORMATS) do
    for _, field in ipairs(format.fields) do
        format.has_payload = format.has_payload or field[1] == "padding"
    end
end

--- Adds the fields to a tree. Gives "unsupported" if one has a code with no word.
---@param packet Packet
---@param tvb Tvb
---@param tree TreeItem
---@return string?
local function show(packet, tvb, tree)
    local problem
    for _, field in ipairs(packet.format.fields) do
        local low, high, first, last = read(packet, field)
        if low and last > first then
            local about, from = FIELDS[field[1]], math.floor(first / 8)
            local range = tvb(from, math.ceil(last / 8) - from)
            if about.style == "bytes" or about.style == "padding" and low ~= 0 then
                tree:add(about.proto, range)
            elseif about.style == "widest" then
                local digits = range:raw():reverse():gsub(".", function(c) return ("%02x"):format(c:byte()) end)
                tree:add(about.proto, range, "0x" .. digits:match("^0*(.+)"))
            elseif about.style == "wide" then
                tree:add(about.proto, range, UInt64.new(low, high))
            elseif low ~= 0 or about.style == "number" or about.style == "coded" and about.words[0] then
                tree:add(about.proto, range, low)
                problem = problem or about.style == "coded" and not about.words[low] and "unsupported" or nil
            end
        end
    end
    return problem
end

--- The collective request that an acknowledgment names in its nexthdr, if it names one.
---
--- It is added to the tree under the request's own field names, so that a filter on a collective keeps both.
---@param packet Packet
---@param tvb Tvb
---@param tree TreeItem
---@return table<string, integer>?
local function show_acked(packet, tvb, tree)
    local _, _, start = find(packet, "nexthdr")
    if not start then
        return nil
    end
    local acked = {}
    for _, slice in ipairs(ACKED) do
        acked[slice[1]] = bits(packet.bytes, start + slice[2], slice[3])
    end
    if acked.other ~= 0 or not FIELDS.kind.words[acked.kind] or not FIELDS.flow.words[acked.flow] then
        return nil
    end
    local subtree = tree:add(tvb(start / 8, 16), "Acknowledged request (project layout)")
    for _, slice in ipairs(ACKED) do
        if slice[1] ~= "other" then
            local first, last = math.floor((start + slice[2]) / 8), math.ceil((start + slice[2] + slice[3]) / 8)
            subtree:add(FIELDS[slice[1]].proto, tvb(first, last - first), acked[slice[1]]):set_generated()
        end
    end
    return acked
end

--- Names a collective request as `genz decode` does.
---@param value fun(name: string): integer
---@return string
local function request(value)
    local epoch, phase = value("epoch"), value("phase")
    return ("%s %s group %d%s #%.0f%s seg %.0f"):format(
        FIELDS.kind.words[value("kind")] or value("kind"), FIELDS.flow.words[value("flow")] or value("flow"),
        value("group"), epoch == 1 and "" or " epoch " .. epoch,
        value("collective"), phase == 0 and "" or " phase " .. phase, value("segment"))
end

---@param packet Packet
---@param name string
---@param acked table<string, integer>?
---@return string
local function summary(packet, name, acked)
    local reason = get(packet, "reason")
    if get(packet, "kind") and get(packet, "segment") then
        name = name .. " " .. request(function(field) return get(packet, field) end)
        name = name .. (get(packet, "poll") == 1 and " poll" or "")
    elseif reason then
        name = name .. " " .. (FIELDS.reason.words[reason] or reason)
        name = name .. (acked and " to " .. request(function(field) return acked[field] end) or "")
    end
    return name .. (packet.format.layout == "project" and " (project layout)" or "")
end

--- Dissects the packet at the start of `tvb`. Gives its summary, and its size if the next can be found.
---@param tvb Tvb
---@param parent TreeItem
---@return string, integer?
local function dissect(tvb, parent)
    local bytes = tvb:len() > 0 and tvb:raw(0, math.min(tvb:len(), LONGEST)) or ""
    local packet = {bytes = bytes, format = RAW.unicast, starts = {[0] = 0, 0}, rest = 0, padding = 0}
    local name, len = "unknown", get(packet, "len")
    local problem
    if #bytes >= 8 then
        local ocl = get(packet, "ocl")
        local number = ocl * 32 + get(packet, "opcode")
        name, packet.format = NAMES[number], FORMATS[number] or (ocl == MULTICAST and RAW.multicast or RAW.unicast)
    end
    local pcrc_good = #bytes >= 4 and get(packet, "pcrc") == 63 - shift(bit.bxor(get(packet, "vc") * 128 + len, 63), 12, 0x3d)
    local size = pcrc_good and 4 * len or 0
    local whole, ecrc_good = size >= SHORTEST and size <= #bytes, false
    if whole then
        ecrc_good = bits(bytes, 8 * size - 24, 24) == ecrc(bytes, size - 3)
        problem = place(packet, size)
        problem = not ecrc_good and "ecrc" or problem
    elseif #bytes >= 4 and (size < SHORTEST or size > LONGEST) then
        problem = pcrc_good and "malformed" or "pcrc"
    else
        problem = "truncated"
        place(packet, size)
    end

    local tree = whole and parent:add(genz, tvb(0, size)) or parent:add(genz)
    tree:add(own.format, name):set_generated()
    tree:add(own.layout, packet.format.layout):set_generated()
    local uncoded = show(packet, tvb, tree)
    problem = problem or uncoded
    local acked = whole and name == "Core64 StandaloneAck" and show_acked(packet, tvb, tree) or nil
    if #bytes >= 4 then
        tree:add(own.pcrc, pcrc_good and GOOD or BAD):set_generated()
    end
    if whole then
        tree:add(own.ecrc, ecrc_good and GOOD or BAD):set_generated()
    end
    local text = summary(packet, name, acked)
    if problem then
        tree:add(own.error, problem):set_generated()
        tree:add_proto_expert_info(damaged, problem)
        text = text .. " [" .. problem .. "]"
    elseif packet.rest >= SHORTEST and get(packet, "packet") then
        text = text .. ": " .. dissect(tvb(packet.starts[4], packet.rest):tvb(), tree)
    end
    tree:set_text("Gen-Z, " .. text)
    return text, whole and size or nil
end

---@param tvb Tvb
---@param pinfo Pinfo
---@param tree TreeItem
---@return integer
function genz.dissector(tvb, pinfo, tree)
    if tvb:len() < 2 or tvb(0, 1):uint() ~= SUBTYPE then
        return 0
    end
    pinfo.cols.protocol = "Gen-Z"
    tree:add(own.version, tvb(1, 1)):set_hidden()
    if tvb(1, 1):uint() ~= VERSION then
        local text = ("Ethernet framing version %d is not supported"):format(tvb(1, 1):uint())
        local item = tree:add(genz, tvb(), "Gen-Z, " .. text)
        item:add(own.error, "unsupported"):set_generated()
        pinfo.cols.info = text
        return tvb:len()
    end
    local at, count, first = 2, 0, "no packets"
    while at < tvb:len() and tvb:reported_len() - at >= SHORTEST do
        if tvb(at, math.min(4, tvb:len() - at)):uint() == 0 then
            break
        end
        local text, size = dissect(tvb(at):tvb(), tree)
        count, first = count + 1, count == 0 and text or first
        at = size and at + size or tvb:len()
    end
    pinfo.cols.info = first .. (count > 1 and (", and %d more"):format(count - 1) or "")
    return tvb:len()
end

DissectorTable.get("ethertype"):add(ETHERTYPE, genz)
