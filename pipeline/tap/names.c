/* A connection's name table. Indexes count from 1, in order of first use. */
#include "tap.h"

#include <stdlib.h>

/* The first two are limits of the feed protocol. */
#define MAX_NAMES (1 << 16)
#define MAX_TEXT_BYTES (8 << 20)
#define SLOT_COUNT (2 * MAX_NAMES)
#define ADDRESS_CACHE_BITS 14
#define MAX_NAMES_PER_TASK 3 /* Its name, and its type with and without details. */

struct name_table {
    uint32_t count;
    /* Name indexes, by the address of the vendor's string. A hit must be verified. */
    uint32_t address_cache[1 << ADDRESS_CACHE_BITS];
    uint32_t slots[SLOT_COUNT]; /* Name indexes, by content hash, with linear probing. */
    uint32_t end_offsets[MAX_NAMES + 1]; /* Each name in `text` ends with a zero byte. */
    char text[MAX_TEXT_BYTES]; /* Untouched pages use no memory. */
};

static const char *get_name_text(const struct name_table *names, uint32_t name_index) {
    return names->text + names->end_offsets[name_index - 1];
}

static uint32_t get_name_length(const struct name_table *names, uint32_t name_index) {
    return names->end_offsets[name_index] - names->end_offsets[name_index - 1] - 1;
}

static uint64_t mix_bits(uint64_t value) {
    return (value ^ value >> 32) * UINT64_C(0x9E3779B97F4A7C15);
}

static uint32_t hash_bytes(const char *text, size_t length) {
    uint64_t hash = length;
    uint64_t tail = 0;
    for (; length >= 8; text += 8, length -= 8)
        hash = mix_bits(hash ^ READ_FIELD(uint64_t, text, 0));
    while (length--)
        tail = tail << 8 | (uint8_t)*text++;
    return mix_bits(mix_bits(hash ^ tail)) >> 32;
}

struct name_table *names_create(void) {
    return calloc(1, sizeof(struct name_table));
}

void names_reset(struct name_table *names) {
    memset(names, 0, offsetof(struct name_table, end_offsets));
}

/* Returns true if the names of one more task might not fit. */
bool names_are_full(const struct name_table *names) {
    return names->count + MAX_NAMES_PER_TASK > MAX_NAMES ||
           names->end_offsets[names->count] + 2 * (MAX_NAME_BYTES + 1) > MAX_TEXT_BYTES;
}

uint32_t names_get_count(const struct name_table *names) {
    return names->count;
}

uint32_t names_intern(struct name_table *names, const char *text, size_t length) {
    uint32_t slot = hash_bytes(text, length) % SLOT_COUNT;
    uint32_t name_index;
    for (; (name_index = names->slots[slot]); slot = (slot + 1) % SLOT_COUNT)
        if (get_name_length(names, name_index) == length &&
            !memcmp(get_name_text(names, name_index), text, length))
            return name_index;
    uint32_t start_offset = names->end_offsets[names->count];
    memcpy(names->text + start_offset, text, length);
    names->text[start_offset + length] = 0;
    names->end_offsets[++names->count] = start_offset + length + 1;
    names->slots[slot] = names->count;
    return names->count;
}

uint32_t names_intern_string(struct name_table *names, const char *text) {
    if (!text || !*text)
        return 0;
    uint64_t address_hash = mix_bits(mix_bits((uintptr_t)text));
    uint32_t *cached_index = &names->address_cache[address_hash >> (64 - ADDRESS_CACHE_BITS)];
    /* The text must be compared, because the memory of an unloaded module is reused. */
    if (!*cached_index || strcmp(get_name_text(names, *cached_index), text))
        *cached_index = names_intern(names, text, strnlen(text, MAX_NAME_BYTES));
    return *cached_index;
}

size_t names_get_encoded_size(const struct name_table *names, uint32_t after_index, uint32_t last_index) {
    /* A frame has a u32 length for each name instead of its zero byte. */
    return names->end_offsets[last_index] - names->end_offsets[after_index] +
           (sizeof(uint32_t) - 1) * (last_index - after_index);
}

void names_encode(const struct name_table *names, uint32_t after_index, uint32_t last_index, char *output) {
    char *text = output + sizeof(uint32_t) * (last_index - after_index);
    for (uint32_t name_index = after_index + 1; name_index <= last_index; name_index++) {
        uint32_t length = get_name_length(names, name_index);
        output = mempcpy(output, &length, sizeof length);
        text = mempcpy(text, get_name_text(names, name_index), length);
    }
}
