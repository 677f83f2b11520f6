// Moves one tile of one chunk, under the Simple or the LL protocol.
#pragma once
#include "arithmetic.h"

// Independent loads that a thread has in flight before it uses the first.
constexpr u32 PACKS_IN_FLIGHT = 4;

// Where a tile of a chunk lies. Byte i is data[i] below `inside`, and spill[i] from there on.
struct Span {
    u8* data;
    u8* spill;
    u32 inside;

    // The leading bytes that vector accesses can reach.
    INLINE u32 vector_bytes() const {
        return u64(data) % PACK_BYTES == 0 ? inside - inside % PACK_BYTES : 0;
    }

    INLINE bool is(const Span& other) const {
        return data == other.data && spill == other.spill && inside == other.inside;
    }

    template <class Bits> INLINE Bits& element(u32 at) const {
        return *reinterpret_cast<Bits*>((at < inside ? data : spill) + at);
    }

    INLINE Pack load(Type type, u32 at) const {
        if (at < vector_bytes()) return load_pack(data + at);
        return with_format(type, [&](auto format) {
            using Bits = typename decltype(format)::Bits;
            Lanes<Bits> lanes;
            UNROLL for (u32 i = 0; i < lanes.COUNT; ++i) {
                lanes.at[i] = element<Bits>(at + i * sizeof(Bits));
            }
            return bit_cast<Pack>(lanes);
        });
    }

    INLINE void store(Type type, u32 at, Pack pack) const {
        if (at < vector_bytes()) return store_pack(data + at, pack);
        with_format(type, [&](auto format) {
            using Bits = typename decltype(format)::Bits;
            const auto lanes = bit_cast<Lanes<Bits>>(pack);
            UNROLL for (u32 i = 0; i < lanes.COUNT; ++i) {
                element<Bits>(at + i * sizeof(Bits)) = lanes.at[i];
            }
        });
    }
};

// A step's operands for one chunk. One that the step lacks has null `data`.
struct Transfer {
    Arithmetic arithmetic;
    Span from, with, to, send;
    u32 bytes;
    // This thread takes the pack at byte `first`, and one more every `stride` bytes.
    u32 first, stride;
    // For an average: its factor, and which operands come from the rank's input.
    double scale;
    bool from_input, with_input;

    INLINE Pack term(Pack pack, bool is_input) const {
        const bool scales = arithmetic.op == Operator::Average && is_input;
        return scales ? scaled(arithmetic.type, pack, scale) : pack;
    }

    INLINE Pack sum(Pack first_term, Pack other) const {
        return combine(arithmetic, first_term, term(other, with_input));
    }
};

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }

INLINE void move_simple(const Transfer& t) {
    const u32 vector_bytes = least(least(t.from.vector_bytes(), t.with.vector_bytes()),
                                   least(t.to.vector_bytes(), t.send.vector_bytes()));
    u32 at = t.first;
    for (; at + (PACKS_IN_FLIGHT - 1) * t.stride < vector_bytes; at += PACKS_IN_FLIGHT * t.stride) {
        Pack packs[PACKS_IN_FLIGHT], others[PACKS_IN_FLIGHT];
        UNROLL for (u32 i = 0; i < PACKS_IN_FLIGHT; ++i) {
            packs[i] = t.term(load_pack(t.from.data + (at + i * t.stride)), t.from_input);
        }
        if (t.with.data) {
            UNROLL for (u32 i = 0; i < PACKS_IN_FLIGHT; ++i) {
                others[i] = load_pack(t.with.data + (at + i * t.stride));
            }
            UNROLL for (u32 i = 0; i < PACKS_IN_FLIGHT; ++i) {
                packs[i] = t.sum(packs[i], others[i]);
            }
        }
        UNROLL for (u32 i = 0; i < PACKS_IN_FLIGHT; ++i) {
            if (t.send.data) store_pack(t.send.data + (at + i * t.stride), packs[i]);
            if (t.to.data) store_pack(t.to.data + (at + i * t.stride), packs[i]);
        }
    }
    const Type type = t.arithmetic.type;
    for (; at < t.bytes; at += t.stride) {
        Pack pack = t.term(t.from.load(type, at), t.from_input);
        if (t.with.data) pack = t.sum(pack, t.with.load(type, at));
        if (t.send.data) t.send.store(type, at, pack);
        if (t.to.data) t.to.store(type, at, pack);
    }
}

// Under LL, every 4 bytes of data travel in one word with the message's number, so they need no
// fence. A pack takes two lines, `bytes` apart, so that a warp's accesses are contiguous.
INLINE Pack make_line(u64 data, u32 flag) {
    return {u64(flag) << 32 | u32(data), u64(flag) << 32 | data >> 32};
}

INLINE bool has_arrived(Pack line, u32 flag) {
    return u32(line.low >> 32) == flag && u32(line.high >> 32) == flag;
}

INLINE u64 line_data(Pack line) { return line.high << 32 | u32(line.low); }

// Returns false if `keep_waiting` gave up.
template <class Wait>
INLINE bool move_low_latency(const Transfer& t, bool receives, u32 flag_in, u32 flag_out,
                             Wait keep_waiting) {
    const Type type = t.arithmetic.type;
    for (u32 at = t.first; at < t.bytes; at += t.stride) {
        Pack pack, other = {};
        if (t.with.data) other = t.with.load(type, at);
        if (receives) {
            for (;;) {
                const Pack low = load_line(t.from.data + at);
                const Pack high = load_line(t.from.data + t.bytes + at);
                pack = {line_data(low), line_data(high)};
                if (has_arrived(low, flag_in) && has_arrived(high, flag_in)) break;
                if (!keep_waiting()) return false;
            }
        } else {
            pack = t.term(t.from.load(type, at), t.from_input);
        }
        if (t.with.data) pack = t.sum(pack, other);
        if (t.send.data) {
            store_line(t.send.data + at, make_line(pack.low, flag_out));
            store_line(t.send.data + t.bytes + at, make_line(pack.high, flag_out));
        }
        if (t.to.data) t.to.store(type, at, pack);
    }
    return true;
}
