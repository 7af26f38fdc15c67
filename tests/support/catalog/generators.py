"""The three generators in numpy. tests/kernels/test_random.py holds the kernels to published vectors too."""

import numpy as np

LOW = np.uint64(0xFFFFFFFF)


def counters(first, count, words):
    """The 32-bit words of `count` counters, least significant first."""
    numbers = first + np.arange(count, dtype=object)
    return [(numbers >> 32 * word & 0xFFFFFFFF).astype(np.uint64) for word in range(words)]


def interleaved(words, size):
    return np.stack(words, 1).astype(np.uint32).ravel()[:size].copy()


def philox(key, counter, size, rounds=10):
    a, b, c, d = counters(counter, -(-size // 4), 4)
    for round_number in range(rounds):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        first_key = key + round_number * 0x9E3779B9 & 0xFFFFFFFF
        second_key = (key >> 32) + round_number * 0xBB67AE85 & 0xFFFFFFFF
        a, b, c, d = right >> 32 ^ b ^ first_key, right & LOW, left >> 32 ^ d ^ second_key, left & LOW
    return interleaved([a, b, c, d], size)


def threefry(key, counter, size, rounds=20):
    keys = [key & 0xFFFFFFFF, key >> 32]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = (word.astype(np.uint32) + keys[i] for i, word in enumerate(counters(counter, -(-size // 2), 2)))
    for done, rotation in enumerate(((13, 15, 26, 6, 17, 29, 16, 24) * rounds)[:rounds], start=1):
        a = a + b
        b = (b << rotation | b >> 32 - rotation) ^ a
        if done % 4 == 0:
            a, b = a + keys[done // 4 % 3], b + keys[(done // 4 + 1) % 3] + done // 4
    return interleaved([a, b], size)


def squares(key, counter, size, rounds=4):
    low, high = counters(counter, size, 2)
    x = y = (high << 32 | low) * key
    *early, last = ([y, y + key] * rounds)[:rounds]
    for addend in early:
        x = x * x + addend
        x = x >> 32 | x << 32
    return ((x * x + last) >> 32).astype(np.uint32)


GENERATORS = {"philox": philox, "threefry": threefry, "squares": squares}
