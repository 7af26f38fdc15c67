// Counter-based generators. Each turns a key and a counter into WORDS 32-bit words.
//
// Philox and Threefry: Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
// Squares: Widynski, "Squares: a fast counter-based RNG" (2020).
#pragma once
#include "common.cuh"

INLINE unsigned high_half(u64 value) { return value >> 32; }

struct Philox {  // 4 x 32
    static constexpr int WORDS = 4, ROUNDS = 10;
    static INLINE void generate(unsigned* words, u64 key, u64 counter, u64 counter_high,
                                int rounds = ROUNDS) {
        unsigned x0 = counter, x1 = high_half(counter), x2 = counter_high, x3 = high_half(counter_high);
        unsigned key0 = key, key1 = high_half(key);
#pragma unroll ROUNDS
        for (int round = 0; round < rounds; round++, key0 += 0x9e3779b9u, key1 += 0xbb67ae85u) {
            const u64 first = u64(0xd2511f53u) * x0, second = u64(0xcd9e8d57u) * x2;
            x0 = high_half(second) ^ x1 ^ key0;
            x1 = second;
            x2 = high_half(first) ^ x3 ^ key1;
            x3 = first;
        }
        words[0] = x0, words[1] = x1, words[2] = x2, words[3] = x3;
    }
};

struct Threefry {  // 2 x 32
    static constexpr int WORDS = 2, ROUNDS = 20;
    static INLINE void generate(unsigned* words, u64 key, u64 counter, u64, int rounds = ROUNDS) {
        // The rotations 13, 15, 26, 6, 17, 29, 16 and 24 are the bytes of a number, and the three keys take
        // turns in variables, because arrays would go to local memory where `rounds` is not a constant.
        constexpr u64 ROTATIONS = 0x18101d11061a0f0dull;
        unsigned key0 = key, key1 = high_half(key), key2 = key0 ^ key1 ^ 0x1bd11bdau;
        unsigned x0 = unsigned(counter) + key0, x1 = high_half(counter) + key1;
#pragma unroll ROUNDS
        for (unsigned round = 1; round <= rounds; round++) {
            x0 += x1;
            x1 = __funnelshift_l(x1, x1, unsigned(ROTATIONS >> ((round - 1) % 8 * 8))) ^ x0;
            if (round % 4 == 0) {
                const unsigned oldest = key0;
                key0 = key1, key1 = key2, key2 = oldest;
                x0 += key0;
                x1 += key1 + round / 4;
            }
        }
        words[0] = x0, words[1] = x1;
    }
};

struct Squares {  // 32 bits
    static constexpr int WORDS = 1, ROUNDS = 4;
    static INLINE void generate(unsigned* words, u64 key, u64 counter, u64, int rounds = ROUNDS) {
        const u64 start = counter * key;
        u64 x = start;
#pragma unroll ROUNDS
        for (int round = 0; round < rounds; round++) {
            x = x * x + (round % 2 ? start + key : start);
            x = x << 32 | x >> 32;
        }
        words[0] = x;
    }
};
