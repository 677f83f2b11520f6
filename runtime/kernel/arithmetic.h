// The data types and operators. On a GPU `Arithmetic` is a constant and every switch folds away.
#pragma once

// A format says how a type is stored, and in what it is computed.
template <class StoredAs, class ComputedAs> struct Plain {
    using Bits = StoredAs;
    using Value = ComputedAs;
    static INLINE Value decode(Bits bits) { return bit_cast<Value>(bits); }
    static INLINE Bits encode(Value value) { return bit_cast<Bits>(value); }
};

// A float has over twice the digits of these two, so rounding twice gives what rounding once would.
struct Half {
    using Bits = u16;
    using Value = float;
    static INLINE float decode(u16 bits) { return half_to_float(bits); }
    static INLINE u16 encode(float value) { return float_to_half(value); }
};

struct BrainFloat {
    using Bits = u16;
    using Value = float;
    static INLINE float decode(u16 bits) { return bit_cast<float>(u32(bits) << 16); }
    static INLINE u16 encode(float value) {
        const u32 bits = bit_cast<u32>(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

template <class Visitor> INLINE auto with_format(Type type, Visitor visit) {
    switch (type) {
        case Type::F16: return visit(Half());
        case Type::Bf16: return visit(BrainFloat());
        case Type::F32: return visit(Plain<u32, float>());
        case Type::F64: return visit(Plain<u64, double>());
        case Type::I8: return visit(Plain<u8, signed char>());
        case Type::U8: return visit(Plain<u8, u8>());
        case Type::I32: return visit(Plain<u32, int>());
        case Type::U32: return visit(Plain<u32, u32>());
        case Type::U64: return visit(Plain<u64, u64>());
        default: return visit(Plain<u64, i64>());
    }
}

template <class Value> constexpr bool IS_INTEGER = Value(1) / Value(2) == Value(0);

// Integers wrap around. Min and max pass over a NaN, and put -0 below +0, so that the order of
// their operands never matters.
template <class Format, class Bits> INLINE Bits apply(Operator op, Bits a, Bits b) {
    const auto x = Format::decode(a), y = Format::decode(b);
    if constexpr (IS_INTEGER<typename Format::Value>) {
        if (op == Operator::Min) return x < y ? a : b;
        if (op == Operator::Max) return x > y ? a : b;
        return op == Operator::Product ? a * b : a + b;
    } else {
        if (op == Operator::Min) return x == y ? a | b : x < y || y != y ? a : b;
        if (op == Operator::Max) return x == y ? a & b : x > y || y != y ? a : b;
        return Format::encode(op == Operator::Product ? x * y : x + y);
    }
}

template <class Bits> struct Lanes {
    static constexpr u32 COUNT = PACK_BYTES / sizeof(Bits);
    Bits at[COUNT];
};

INLINE Pack combine(Arithmetic arithmetic, Pack a, Pack b) {
    return with_format(arithmetic.type, [&](auto format) {
        using Format = decltype(format);
        using Elements = Lanes<typename Format::Bits>;
        Elements x = bit_cast<Elements>(a);
        const Elements y = bit_cast<Elements>(b);
        UNROLL for (u32 i = 0; i < Elements::COUNT; ++i) {
            x.at[i] = apply<Format>(arithmetic.op, x.at[i], y.at[i]);
        }
        return bit_cast<Pack>(x);
    });
}

// As in NCCL, the factor is first rounded to the type.
template <class Format, class Bits> INLINE Bits times(Bits bits, double scale) {
    if constexpr (IS_INTEGER<typename Format::Value>) {
        return bits;
    } else {
        const auto factor = Format::decode(Format::encode(typename Format::Value(scale)));
        return Format::encode(multiply(Format::decode(bits), factor));
    }
}

INLINE Pack scaled(Type type, Pack pack, double scale) {
    return with_format(type, [&](auto format) {
        using Format = decltype(format);
        auto lanes = bit_cast<Lanes<typename Format::Bits>>(pack);
        UNROLL for (u32 i = 0; i < lanes.COUNT; ++i) lanes.at[i] = times<Format>(lanes.at[i], scale);
        return bit_cast<Pack>(lanes);
    });
}

// Adding takes whole, aligned packs. It is what the benchmark compares the kernel with.
INLINE void sweep(const Sweep& work, Arithmetic arithmetic, u64 thread, u64 threads) {
    if (work.action == Action::Add) {
        for (u64 at = thread * PACK_BYTES; at < work.bytes; at += threads * PACK_BYTES) {
            const Pack sum = combine(arithmetic, load_pack(work.to + at), load_pack(work.from + at));
            store_pack(work.to + at, sum);
        }
        return;
    }
    with_format(arithmetic.type, [&](auto format) {
        using Format = decltype(format);
        using Bits = typename Format::Bits;
        Bits* elements = reinterpret_cast<Bits*>(work.to);
        for (u64 i = thread; i < work.bytes / sizeof(Bits); i += threads) {
            elements[i] = work.action == Action::Scale
                              ? times<Format>(elements[i], work.scale)
                              : Format::encode(Format::decode(elements[i]) / int(work.divisor));
        }
    });
}
