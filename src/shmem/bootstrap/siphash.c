#include "shmem/bootstrap/siphash.h"

#include <string.h>

static uint64_t rotate(uint64_t word, int bits)
{
    return word << bits | word >> (64 - bits);
}

static void mix(uint64_t v[4], int rounds)
{
    for (int i = 0; i < rounds; i++) {
        v[0] += v[1];
        v[2] += v[3];
        v[1] = rotate(v[1], 13) ^ v[0];
        v[3] = rotate(v[3], 16) ^ v[2];
        v[0] = rotate(v[0], 32) + v[3];
        v[2] += v[1];
        v[1] = rotate(v[1], 17) ^ v[2];
        v[3] = rotate(v[3], 21) ^ v[0];
        v[2] = rotate(v[2], 32);
    }
}

uint64_t mw_siphash(mw_key key, const void *data, size_t bytes)
{
    uint64_t v[4] = {key.words[0] ^ 0x736f6d6570736575, key.words[1] ^ 0x646f72616e646f6d,
                     key.words[0] ^ 0x6c7967656e657261, key.words[1] ^ 0x7465646279746573};
    const unsigned char *input = data;
    for (size_t at = 0; at <= bytes; at += 8) {
        uint64_t word = bytes - at < 8 ? (uint64_t)bytes << 56 : 0;
        for (size_t i = 0; i < 8 && at + i < bytes; i++)
            word |= (uint64_t)input[at + i] << (8 * i);
        v[3] ^= word;
        mix(v, 2);
        v[0] ^= word;
    }
    v[2] ^= 0xff;
    mix(v, 4);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}

mw_key mw_key_derive(mw_key key, const void *data, size_t bytes)
{
    mw_key derived;
    for (unsigned char half = 0; half < 2; half++) {
        const unsigned char labels[2][2] = {{half, 0}, {half, 1}};
        mw_key own = {{mw_siphash(key, labels[0], 2), mw_siphash(key, labels[1], 2)}};
        derived.words[half] = mw_siphash(own, data, bytes);
    }
    return derived;
}

mw_key mw_key_derive_text(mw_key key, const char *text)
{
    return mw_key_derive(key, text, text ? strlen(text) : 0);
}
