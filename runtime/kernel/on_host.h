// All that the kernel needs from a GPU, on CPU threads. on_gpu.h is its twin.
//
// It gives no ordering that a GPU does not, so that ThreadSanitizer sees a missing barrier or fence.
#pragma once
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "tables.h"

#define INLINE inline
#define UNROLL

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packs and futexes assume it");

template <class To, class From> inline To bit_cast(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

// Aligned accesses, as on a GPU, where a misaligned one is a fault.
inline Pack load_pack(const u8* at) { return *reinterpret_cast<const Pack*>(at); }
inline void store_pack(u8* at, Pack pack) { *reinterpret_cast<Pack*>(at) = pack; }

inline Pack load_line(const u8* at) {
    const u64* words = reinterpret_cast<const u64*>(at);
    return {__atomic_load_n(words, __ATOMIC_RELAXED), __atomic_load_n(words + 1, __ATOMIC_RELAXED)};
}

inline void store_line(u8* at, Pack line) {
    u64* words = reinterpret_cast<u64*>(at);
    __atomic_store_n(words, line.low, __ATOMIC_RELAXED);
    __atomic_store_n(words + 1, line.high, __ATOMIC_RELAXED);
}

inline u64 acquire(const u64* counter) { return __atomic_load_n(counter, __ATOMIC_ACQUIRE); }

inline u64 clock_ns() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}

inline void sleep_ns(u32 ns) {
    const timespec length = {ns / 1'000'000'000, ns % 1'000'000'000};
    nanosleep(&length, nullptr);
}

// Blocks far outnumber cores, so a waiter sleeps until `counter` moves. It wakes now and then to
// see its deadline and the abort flag.
inline bool idle(const u64* counter, u64 target, u32) {
    const timespec nap = {0, 200'000'000};
    const u64 seen = __atomic_load_n(counter, __ATOMIC_RELAXED);
    if (seen < target) syscall(SYS_futex, counter, FUTEX_WAIT, u32(seen), &nap);
    return true;
}

inline u32 ceil_log2(u32 number) { return number == 1 ? 0 : 32 - __builtin_clz(number - 1); }

template <class Float> inline Float multiply(Float a, Float b) { return a * b; }

inline float half_to_float(u16 half) {
    const u32 shifted = u32(half & 0x7fff) << 13;
    const bool finite = (half & 0x7c00) != 0x7c00;
    // The product moves the exponent from one bias to the other, for subnormals too.
    const float size =
        finite ? bit_cast<float>(shifted) * 0x1p112f : bit_cast<float>(shifted | 0x7f800000);
    return half & 0x8000 ? -size : size;
}

// Rounds to nearest, ties to even.
inline u16 float_to_half(float value) {
    const u32 sign = bit_cast<u32>(value) >> 16 & 0x8000;
    const u32 bits = bit_cast<u32>(value) & 0x7fffffff;
    const float size = bit_cast<float>(bits);
    if (size != size) return 0x7fff;
    if (size >= 65520.0f) return sign | 0x7c00;
    // The last place of 0.5f is that of a subnormal half, so the addition does the rounding.
    if (size < 0x1p-14f) return sign | (bit_cast<u32>(size + 0.5f) - bit_cast<u32>(0.5f));
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

// What the threads of one block share.
struct Team {
    pthread_barrier_t barrier;
    u32 threads;
    // The number of the last barrier at which a thread passed `false`.
    u64 refused_at;
};

class Thread {
  public:
    Thread(Team& team, u32 index) : team(team), number(index) {}

    u32 index() const { return number; }
    u32 count() const { return team.threads; }

    bool all(bool vote) {
        fenced = false;
        if (team.threads == 1) return vote;
        ++barriers;
        if (!vote) __atomic_store_n(&team.refused_at, barriers, __ATOMIC_RELAXED);
        pthread_barrier_wait(&team.barrier);
        return __atomic_load_n(&team.refused_at, __ATOMIC_RELAXED) != barriers;
    }

    // ThreadSanitizer does not model fences, so they turn the stores after them into releases.
    void fence_gpu() { fenced = true; }
    void fence_system() { fenced = true; }

    void publish(u64* counter, u64 value) {
        if (fenced) {
            __atomic_store_n(counter, value, __ATOMIC_RELEASE);
        } else {
            __atomic_store_n(counter, value, __ATOMIC_RELAXED);
        }
        syscall(SYS_futex, counter, FUTEX_WAKE, INT_MAX);
    }

  private:
    Team& team;
    u32 number;
    u64 barriers = 0;
    bool fenced = false;
};
