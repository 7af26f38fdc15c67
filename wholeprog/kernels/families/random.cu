// Counter-based random numbers: the output is the words of successive counters.
#include "generators.cuh"

constexpr int THREADS = 256;
constexpr int THREAD_WORDS = 4;

// An integer is one or two words themselves. A float is uniform in [0, 1), from as many top bits as it has
// digits.
template <class T> INLINE Wide<T> value_from(const unsigned* words) {
    if constexpr (!IS_FLOAT<T>) return sizeof(T) == 8 ? u64(words[1]) << 32 | words[0] : words[0];
    else if constexpr (SAME<T, __nv_bfloat16>) return (words[0] >> 24) * 0x1p-8f;
    else if constexpr (sizeof(T) == 2) return (words[0] >> 21) * 0x1p-11f;
    else if constexpr (sizeof(T) == 4) return (words[0] >> 8) * 0x1p-24f;
    else return ((u64(words[1]) << 32 | words[0]) >> 11) * 0x1p-53;
}

template <class T, class Generator, bool ALIGNED>
INLINE void generate_own(T* out, int size, u64 key, u64 counter, u64 counter_high, int rounds) {
    constexpr int VALUE_WORDS = sizeof(T) == 8 ? 2 : 1, COUNT = THREAD_WORDS / VALUE_WORDS;
    constexpr int COUNTERS = THREAD_WORDS / Generator::WORDS;
    unsigned words[THREAD_WORDS];
#pragma unroll
    for (int i = 0; i < COUNTERS; i++) {
        const u64 own = counter + u64(thread_index()) * COUNTERS + i;
        Generator::generate(words + i * Generator::WORDS, key, own, counter_high + (own < counter), rounds);
    }
    Pack<Wide<T>, COUNT> values;
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = value_from<T>(words + i * VALUE_WORDS);
    const int first = thread_index() * COUNT;
    if (ALIGNED && first + COUNT <= size) store<COUNT>(out + first, values);
    else store_within<COUNT, 1>(out, first, size, values);
}

template <class T, class Generator, bool ALIGNED>
__global__ void __launch_bounds__(THREADS)
    generate(T* out, int size, u64 key, u64 counter, u64 counter_high) {
    generate_own<T, Generator, ALIGNED>(out, size, key, counter, counter_high, Generator::ROUNDS);
}

// With any number of rounds. A key or a counter in memory, where there is one, stands for the argument.
template <class T, class Generator, bool ALIGNED>
__global__ void __launch_bounds__(THREADS)
    generate_general(T* out, int size, u64 key, u64 counter, u64 counter_high, const u64* stored_key,
                     const u64* stored_counter, int rounds) {
    generate_own<T, Generator, ALIGNED>(out, size, stored_key ? *stored_key : key,
                                        stored_counter ? *stored_counter : counter, counter_high, rounds);
}
