// Gen-Z packets, as written by `genz formats --as c` (genz VERSION_OF_GENZ). Do not edit.
//
// A packet is a sequence of parts. Bit n of a part is bit n % 8 of its byte n / 8. An accessor takes the address of its
// part; those of the header and of a lead take the packet's. Reserved bits are sent as zero.
#ifndef GENZ_FORMATS_H
#define GENZ_FORMATS_H

#include <stddef.h>
#include <stdint.h>

static inline uint64_t genz_bits(const uint8_t *part, unsigned bit, unsigned width) {
    uint64_t value = 0;
    for (unsigned n = 0; n < width; n++, bit++) value |= (uint64_t)(part[bit / 8] >> bit % 8 & 1) << n;
    return value;
}

static inline void genz_set_bits(uint8_t *part, unsigned bit, unsigned width, uint64_t value) {
    for (unsigned n = 0; n < width; n++, bit++)
        part[bit / 8] = (uint8_t)((part[bit / 8] & ~(1u << bit % 8)) | (value >> n & 1) << bit % 8);
}

// GENERATED

// The pcrc of a packet of `len` words on channel `vc`.
static inline uint8_t genz_pcrc(uint64_t vc, uint64_t len) {
    uint64_t state = GENZ_PCRC_ONES ^ (vc << 7 | len);
    for (int n = 0; n < 12; n++) state = state >> 1 ^ (state & 1 ? GENZ_PCRC_POLYNOMIAL : 0);
    return (uint8_t)(state ^ GENZ_PCRC_ONES);
}

// The ecrc of a whole packet of `size` bytes. It covers all but the last three, which hold it.
static inline uint32_t genz_ecrc(const uint8_t *packet, size_t size) {
    uint32_t state = GENZ_ECRC_ONES;
    for (size_t at = 0; at + 3 < size; at++) {
        state ^= packet[at];
        for (int n = 0; n < 8; n++) state = state >> 1 ^ (state & 1 ? GENZ_ECRC_POLYNOMIAL : 0);
    }
    return state ^ GENZ_ECRC_ONES;
}

// Sets len and both CRCs of a packet of `size` bytes, once its other fields are in place.
static inline void genz_seal(uint8_t *packet, size_t size) {
    genz_header_set_len(packet, size / 4);
    genz_header_set_pcrc(packet, genz_pcrc(genz_header_vc(packet), size / 4));
    genz_set_bits(packet + size - 3, 0, 24, genz_ecrc(packet, size));
}

#endif
