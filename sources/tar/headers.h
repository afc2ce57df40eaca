/* The tar header and the PAX record. Pure functions of bytes: no Python, no I/O. */

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { BLOCK = 512, SIZE_AT = 124, SUM_AT = 148, TYPE_AT = 156, LINK_AT = 157, MAGIC_AT = 257, PREFIX_AT = 345 };

/* Far above any file, and low enough that sums of offsets and sizes cannot overflow. */
#define LARGEST ((int64_t)1 << 60)

typedef struct {
    const uint8_t *at;
    int64_t length;
} Text;

static inline int64_t padded(int64_t size) { return (size + BLOCK - 1) & ~(int64_t)(BLOCK - 1); }

static inline int64_t until_nul(const uint8_t *at, int64_t most) {
    const uint8_t *nul = memchr(at, 0, (size_t)most);
    return nul ? nul - at : most;
}

static inline bool starts_with(Text text, const char *prefix) {
    return text.length >= (int64_t)strlen(prefix) && !memcmp(text.at, prefix, strlen(prefix));
}

static inline bool equals(Text text, const char *word) {
    return text.length == (int64_t)strlen(word) && starts_with(text, word);
}

/* A numeric field of at most 12 bytes, in octal or GNU's base 256. -1 if it is neither. */
static int64_t parse_number(const uint8_t *at, int length) {
    int64_t value = 0;
    int i = 0;
    if (length && at[0] == 0x80) {
        for (i = 1; i < length; i++) {
            if (value >= LARGEST >> 8) return -1;
            value = value << 8 | at[i];
        }
        return value;
    }
    while (i < length && at[i] == ' ') i++;
    for (; i < length && at[i] >= '0' && at[i] <= '7'; i++) value = value << 3 | (at[i] - '0');
    return i == length || at[i] == 0 || at[i] == ' ' ? value : -1;
}

static int64_t parse_decimal(Text text) {
    int64_t value = 0;
    for (int64_t i = 0; i < text.length; i++) {
        if (text.at[i] < '0' || text.at[i] > '9' || value >= LARGEST / 10) return -1;
        value = value * 10 + (text.at[i] - '0');
    }
    return text.length ? value : -1;
}

/* The halves are added first, in 16 bits, which cannot overflow and which compilers vectorise well. */
static inline int64_t block_sum(const uint8_t *block) {
    uint16_t low = 0, high = 0;
    for (int i = 0; i < BLOCK / 2; i++) {
        low = (uint16_t)(low + block[i]);
        high = (uint16_t)(high + block[BLOCK / 2 + i]);
    }
    return (int64_t)low + high;
}

/* The size that a header states, or -1 if the block is no header. */
static int64_t checked_size(const uint8_t *block) {
    int64_t stated = parse_number(block + SUM_AT, 8);
    if (stated <= 0) return -1;
    int64_t sum = block_sum(block) + 8 * ' ';
    for (int i = 0; i < 8; i++) sum -= block[SUM_AT + i];
    if (sum != stated) { /* Some old writers add signed bytes. */
        for (int i = 0; i < BLOCK; i++) sum -= (block[i] & 0x80) << 1;
        if (sum != stated) return -1;
    }
    return parse_number(block + SIZE_AT, 12);
}

/* Take one "LENGTH key=value\n" record from `rest`. Gives 1, or 0 at the end, or -1 if it is malformed. */
static int next_record(Text *rest, Text *key, Text *value) {
    if (!rest->length || !rest->at[0]) return 0;
    const uint8_t *space = memchr(rest->at, ' ', (size_t)(rest->length < 20 ? rest->length : 20));
    if (!space) return -1;
    int64_t digits = space - rest->at, length = parse_decimal((Text){rest->at, digits});
    if (length < digits + 3 || length > rest->length || rest->at[length - 1] != '\n') return -1;
    const uint8_t *last = rest->at + length - 1, *sign = memchr(space, '=', (size_t)(last - space));
    if (!sign) return -1;
    *key = (Text){space + 1, sign - space - 1};
    *value = (Text){sign + 1, last - sign - 1};
    *rest = (Text){last + 1, rest->length - length};
    return 1;
}

/* Where the dot between key and field is in `name`, or -1 if the member belongs to no sample. */
static int64_t key_length(Text name) {
    const uint8_t *s = name.at;
    int64_t base = name.length;
    while (base && s[base - 1] != '/') base--;
    const uint8_t *dot = memchr(s + base, '.', (size_t)(name.length - base));
    if (!dot) return -1;
    if (starts_with(name, "__")) {
        const uint8_t *slash = memchr(s, '/', (size_t)name.length);
        int64_t top = slash ? slash - s : name.length;
        if (top >= 4 && s[top - 1] == '_' && s[top - 2] == '_') return -1;
    }
    if (dot == s + base) { /* WebDataset takes "folder/" for the key, if that folder's name has no dot. */
        Text file = {dot, name.length - base};
        if (!base || starts_with(file, "._") || equals(file, ".DS_Store")) return -1;
        for (int64_t i = base - 2; i >= 0 && s[i] != '/'; i--)
            if (s[i] == '.') return -1;
    }
    return dot - s;
}
