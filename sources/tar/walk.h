/* Follow the headers of a tar, in memory or in a file, and read contents. Nothing here needs the GIL. */

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "headers.h"

/* Why a walk ended. Python deals with everything but MORE. */
enum { MORE, SHORT, ZEROS, BAD, OVERSIZE, SPECIAL, FAILED };

enum {
    SMALL = 16 << 10,  /* Contents up to this size are read along with the headers around them. */
    ARENA = 1 << 20,   /* A walk over a file ends when it holds this much. */
    LONGEST_CHAIN = 8, /* Extension headers before one member. */
    VECTORS = 64,
};

/* Bytes in Walk.bytes, by index, since the arena may move as it grows. A length of -1: absent. */
typedef struct {
    int64_t at, length;
} Span;

typedef struct {
    int64_t start, data, size; /* Offsets in the tar of the first header and of the content. */
    int64_t header, content;   /* Indexes in Walk.bytes. The content's is -1 if it is not there. */
    Span name, link, pax;      /* From extension headers. */
    bool sparse;
    uint8_t type;
    char *target; /* Where the content is wanted. */
} Entry;

typedef struct {
    int fd; /* Or -1: then `bytes` is the caller's, and holds everything up to `end`. */
    int64_t position, end, goal, big, header_limit;
    bool keep;

    uint8_t *bytes; /* For a file, an arena of the stretches read so far. */
    int64_t used, capacity;
    int64_t stretch, stretch_at; /* The last stretch: its offset in the tar, its index in `bytes`. */
    int64_t needed, step;        /* The end of what was asked of that stretch; the size of the next read. */

    Entry *entries;
    int64_t count, room;
    Entry special;
    int64_t detail; /* SHORT: the offset wanted. BAD, OVERSIZE: the header's offset. */
    int64_t oversize;
    int64_t file_size, modified; /* The file's, after the last read. */
    int error; /* FAILED: an errno, or -1 if the file shrank. */
} Walk;

static int read_fully(int fd, void *target, int64_t size, int64_t offset) {
    for (int64_t done = 0; done < size;) {
        size_t most = (size_t)(size - done < 1 << 30 ? size - done : 1 << 30);
        ssize_t n = pread(fd, (char *)target + done, most, (off_t)(offset + done));
        if (n < 0 && errno != EINTR) return errno;
        if (n == 0) return -1;
        if (n > 0) done += n;
    }
    return 0;
}

/* Make [offset, offset + size) available, and give its index; or -1, with `detail` or `error` set.
 * After a jump, one read takes as much as the last stretch needed: usually all up to the next jump. */
static int64_t fetch(Walk *w, int64_t offset, int64_t size) {
    int64_t want = offset + size, have = w->stretch + w->used - w->stretch_at;
    if (want > w->end) {
        w->detail = want;
        return -1;
    }
    if (want > have) {
        if (offset > have + BLOCK) {
            w->step = w->needed - w->stretch + BLOCK;
            w->stretch = have = offset;
            w->stretch_at = w->used;
        }
        int64_t n = w->step < 256 << 10 ? w->step : 256 << 10;
        if (n > w->goal + SMALL - have) n = w->goal + SMALL - have;
        if (n < want - have) n = want - have;
        if (n > w->end - have) n = w->end - have;
        if (w->used + n > w->capacity) {
            int64_t capacity = w->used + n + (w->used < 64 << 10 ? 64 << 10 : ARENA);
            uint8_t *grown = realloc(w->bytes, (size_t)capacity);
            if (!grown) {
                w->error = ENOMEM;
                return -1;
            }
            w->bytes = grown;
            w->capacity = capacity;
        }
        if ((w->error = read_fully(w->fd, w->bytes + w->used, n, have))) return -1;
        w->used += n;
        w->step = 4 * n;
    }
    w->needed = want;
    return w->stretch_at + offset - w->stretch;
}

static int unfetched(const Walk *w) { return w->error ? FAILED : SHORT; }

static bool apply_pax(const Walk *w, Entry *e, Span records) {
    Text rest = {w->bytes + records.at, records.length}, key, value;
    int found;
    e->pax = records;
    while ((found = next_record(&rest, &key, &value)) > 0) {
        Span span = {value.at - w->bytes, value.length};
        if (!value.length) continue;
        if (equals(key, "path")) e->name = span;
        else if (equals(key, "linkpath")) e->link = span;
        else if (starts_with(key, "GNU.sparse.")) e->sparse = true;
        else if (equals(key, "size") && (e->size = parse_decimal(value)) < 0) return false;
    }
    return found == 0;
}

/* Read the extension headers and the header of the member at w->position. */
static int read_chain(Walk *w, Entry *e) {
    *e = (Entry){.start = w->position, .size = -1, .content = -1, .name = {0, -1}, .link = {0, -1}};
    int64_t offset = w->position;
    for (int links = 0;; links++) {
        if ((e->header = fetch(w, offset, BLOCK)) < 0) return unfetched(w);
        const uint8_t *header = w->bytes + e->header;
        int64_t size = checked_size(header);
        w->detail = offset;
        if (size < 0) return !links && !block_sum(header) ? ZEROS : BAD;
        if (links > LONGEST_CHAIN) return BAD;
        uint8_t type = e->type = header[TYPE_AT];
        bool extension = type == 'x' || type == 'X' || type == 'L' || type == 'K';
        e->data = offset + BLOCK;
        if ((extension || type == 'g') && size > w->header_limit) {
            w->oversize = size;
            return OVERSIZE;
        }
        if (!extension) {
            if (e->size < 0 || type == 'g') e->size = size;
            if (type >= '1' && type <= '6') e->size = 0;
            return MORE;
        }
        int64_t at = fetch(w, e->data, size);
        if (at < 0) return unfetched(w);
        if (type == 'L') e->name = (Span){at, until_nul(w->bytes + at, size)};
        else if (type == 'K') e->link = (Span){at, until_nul(w->bytes + at, size)};
        else if (!apply_pax(w, e, (Span){at, size})) return BAD;
        offset = e->data + padded(size);
    }
}

static bool append(Walk *w, const Entry *e) {
    if (w->count == w->room) {
        int64_t room = w->room ? 4 * w->room : 64;
        Entry *grown = realloc(w->entries, (size_t)room * sizeof(Entry));
        if (!grown) {
            w->error = ENOMEM;
            return false;
        }
        w->entries = grown;
        w->room = room;
    }
    w->entries[w->count++] = *e;
    return true;
}

/* Collect ordinary members until the goal, or until something that needs Python. */
static int follow(Walk *w) {
    while (w->position < w->goal && (w->fd < 0 || w->used < ARENA)) {
        Entry *e = &w->special;
        int status = read_chain(w, e);
        if (status != MORE) return status;
        int64_t next = e->data + padded(e->size);
        bool rare = e->sparse || (e->type && strchr("12gSM", e->type));
        if (rare || e->size > w->big || next > w->end) return SPECIAL;
        if (!(e->type && strchr("3456ADEINV", e->type))) { /* Devices, folders, labels, ACLs. */
            bool near = w->fd < 0 || (w->keep && e->size <= SMALL);
            if (near && (e->content = fetch(w, e->data, e->size)) < 0) return unfetched(w);
            if (!append(w, e)) return FAILED;
        }
        w->position = next;
    }
    return MORE;
}

/* Read the contents of entries [first, last) that have a target, with the gaps between, in one call. */
static int read_together(const Walk *w, int64_t first, int64_t last, struct iovec *vectors, int n) {
    ssize_t size = 0;
    for (int i = 0; i < n; i++) size += (ssize_t)vectors[i].iov_len;
    if (preadv(w->fd, vectors, n, (off_t)w->entries[first].data) == size) return 0;
    int error = 0;
    for (const Entry *e = w->entries + first; e < w->entries + last && !error; e++)
        if (e->target) error = read_fully(w->fd, e->target, e->size, e->data);
    return error;
}

/* Put each content where it is wanted. Gives an error as in Walk.error. */
static int deliver(const Walk *w) {
    char gap[SMALL];
    struct iovec vectors[VECTORS];
    int n = 0, error;
    int64_t first = 0, reached = 0;
    for (int64_t i = 0; i < w->count; i++) {
        const Entry *e = w->entries + i;
        if (!e->target) continue;
        if (e->content >= 0) {
            memcpy(e->target, w->bytes + e->content, (size_t)e->size);
            continue;
        }
        if (n && (n + 2 > VECTORS || e->data - reached > SMALL)) {
            if ((error = read_together(w, first, i, vectors, n))) return error;
            n = 0;
        }
        if (n) vectors[n++] = (struct iovec){gap, (size_t)(e->data - reached)};
        else first = i;
        vectors[n++] = (struct iovec){e->target, (size_t)e->size};
        reached = e->data + e->size;
    }
    return n ? read_together(w, first, w->count, vectors, n) : 0;
}

/* Done here because os.fstat would give up the GIL once more. */
static void stamp(Walk *w) {
    struct stat s;
    if (w->fd < 0 || fstat(w->fd, &s)) return;
#ifdef __APPLE__
    struct timespec time = s.st_mtimespec;
#else
    struct timespec time = s.st_mtim;
#endif
    w->file_size = s.st_size;
    w->modified = (int64_t)((uint64_t)time.tv_sec * 1000000000u + (uint64_t)time.tv_nsec);
}

/* Hopping from header to header defeats the kernel's own read-ahead on a cold file. */
static void announce(const Walk *w) {
#ifdef POSIX_FADV_WILLNEED
    int64_t size = (w->goal < w->end ? w->goal : w->end) - w->position;
#ifdef RWF_NOWAIT /* The advice costs a tenth of a read from the page cache, so see first if the end is there. */
    char last;
    if (size > 0 && preadv2(w->fd, &(struct iovec){&last, 1}, 1, (off_t)(w->position + size - 1), RWF_NOWAIT) == 1)
        return;
#endif
    if (size > 0) (void)posix_fadvise(w->fd, (off_t)w->position, (off_t)size, POSIX_FADV_WILLNEED);
#else
    (void)w;
#endif
}
