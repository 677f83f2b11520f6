// Reductions. Each step rounds to the element's type, as in NCCL, and goes in the order of ranks.
#include <cmath>
#include <cstring>

#include "nccl.h"

namespace stand_in::nccl {

namespace {

template <class T> T load(const void* from) {
    T value;
    memcpy(static_cast<void*>(&value), from, sizeof value);
    return value;
}

// A float of few bits. `LARGEST` is its largest finite value's bits. The 8-bit ones saturate.
template <class Bits, int MANTISSA, unsigned LARGEST> struct Narrow {
    static constexpr int WIDTH = 8 * sizeof(Bits), DROPPED = 23 - MANTISSA;
    static constexpr int BIAS = (1 << (WIDTH - 2 - MANTISSA)) - 1;
    static constexpr uint32_t SIGN = 1 << (WIDTH - 1), REBIAS = uint32_t(127 - BIAS) << 23;
    // Subnormal values are multiples of 2 to this power.
    static constexpr int LAST_PLACE = 1 - BIAS - MANTISSA;

    Bits bits;

    Narrow() = default;

    // Rounds to nearest, ties to even.
    Narrow(float value) {
        const uint32_t wide = load<uint32_t>(&value), size = wide & INT32_MAX;
        uint32_t rounded;
        if (std::isnan(value)) {
            rounded = SIGN - 1;
        } else if (size < REBIAS + (1 << 23)) {
            rounded = std::nearbyint(std::ldexp(std::fabs(value), -LAST_PLACE));
        } else {
            rounded = (size - REBIAS + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED;
            rounded = std::min(rounded, LARGEST + (WIDTH > 8));
        }
        bits = rounded | (wide >> 31 ? SIGN : 0);
    }

    operator float() const {
        const uint32_t size = bits & (SIGN - 1), wide = (size << DROPPED) + REBIAS;
        const float magnitude = size > LARGEST     ? (size % (1 << MANTISSA) ? NAN : INFINITY)
                                : size >> MANTISSA ? load<float>(&wide)
                                                   : std::ldexp(float(size), LAST_PLACE);
        return bits & SIGN ? -magnitude : magnitude;
    }
};

template <class T> T combine(Operator op, T one, T other) {
    if constexpr (std::is_integral_v<T>) {
        if (op == MAX || op == MIN) return op == MAX ? std::max(one, other) : std::min(one, other);
        // Unsigned, so that an overflow wraps.
        return op == PRODUCT ? uint64_t(one) * uint64_t(other) : uint64_t(one) + uint64_t(other);
    } else {
        const auto a = +one, b = +other;
        return op == MAX       ? std::fmax(a, b)
               : op == MIN     ? std::fmin(a, b)
               : op == PRODUCT ? a * b
                               : a + b;
    }
}

// An average of floats scales each input, and NCCL's machine code fuses that with the sum.
// One of integers divides the sum.
template <class T>
void reduce_as(Operator op, const char* inputs, int ranks, size_t count, char* to) {
    constexpr bool IS_INTEGER = std::is_integral_v<T>;
    const bool scales = op == AVERAGE && !IS_INTEGER;
    const T factor = T(1.0 / ranks);
    for (size_t index = 0; index < count; ++index) {
        T result{};
        for (int rank = 0; rank < ranks; ++rank) {
            T value = load<T>(inputs + (rank * count + index) * sizeof(T));
            if (!scales) {
                result = rank == 0 ? value : combine(op, result, value);
            } else {
                result = rank == 0 ? combine(PRODUCT, value, factor)
                                   : T(std::fma(+value, +factor, +result));
            }
        }
        if constexpr (IS_INTEGER) result = op == AVERAGE ? result / T(ranks) : result;
        memcpy(to + index * sizeof(T), &result, sizeof(T));
    }
}

template <class Action> void with_type(Type type, Action action) {
    switch (type) {
        case I8: return action(int8_t());
        case U8: return action(uint8_t());
        case I32: return action(int32_t());
        case U32: return action(uint32_t());
        case I64: return action(int64_t());
        case U64: return action(uint64_t());
        case F16: return action(Narrow<uint16_t, 10, 0x7bff>());
        case F32: return action(float());
        case F64: return action(double());
        case BF16: return action(Narrow<uint16_t, 7, 0x7f7f>());
        case F8_E4M3: return action(Narrow<uint8_t, 3, 0x7e>());
        case F8_E5M2: return action(Narrow<uint8_t, 2, 0x7b>());
        default: throw Refusal{INVALID_ARGUMENT, "there is no such type"};
    }
}

}  // namespace

size_t size_of(Type type) {
    size_t bytes = 0;
    with_type(type, [&](auto element) { bytes = sizeof element; });
    return bytes;
}

void reduce(const Reduction& reduction, const char* inputs, int ranks, size_t count, char* output) {
    with_type(reduction.type, [&](auto element) {
        reduce_as<decltype(element)>(reduction.op, inputs, ranks, count, output);
    });
}

void scale(const Scalar& factor, char* data, size_t count) {
    with_type(factor.type, [&](auto element) {
        using T = decltype(element);
        const T by = load<T>(factor.on_device ? factor.on_device : factor.value);
        for (char* at = data; at < data + count * sizeof(T); at += sizeof(T)) {
            element = combine(PRODUCT, load<T>(at), by);
            memcpy(at, &element, sizeof(T));
        }
    });
}

}  // namespace stand_in::nccl
