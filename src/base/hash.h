/* FNV-1a, for noticing that two ranks differ. It is no defence against an attacker. */
#ifndef MW_BASE_HASH_H
#define MW_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

#define MW_HASH_START 0xcbf29ce484222325U

static inline uint64_t mw_hash(uint64_t hash, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001b3U;
    return hash;
}

static inline uint64_t mw_hash_number(uint64_t hash, int64_t number)
{
    return (hash ^ (uint64_t)number ^ hash >> 32) * 0x9e3779b97f4a7c15U + 1;
}

#endif
