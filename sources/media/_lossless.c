/* Decodes 16-bit samples or a FLAC stream (RFC 9639) in one call, without the GIL.
   It takes only streams that are sound in every way: for any other it says no, and
   libsndfile or FFmpeg then reads the file, or says what is wrong with it. */
#include "../extension.h"

#include <stdint.h>

#define LARGEST_BLOCK 65536
#define PEEKED 57 /* the bits that one load is sure to give */

typedef struct {
    const uint8_t *data;
    size_t size, at; /* in bytes, and in bits */
} Bits;

/* The next bits, from the top down. Beyond the end they are 0. */
static inline uint64_t peek(const Bits *bits) {
    size_t byte = bits->at >> 3;
    uint64_t word = 0;
    if (byte + 8 <= bits->size) memcpy(&word, bits->data + byte, 8);
    else if (byte < bits->size) memcpy(&word, bits->data + byte, bits->size - byte);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word << (bits->at & 7);
}

static inline uint32_t take(Bits *bits, int count) {
    uint32_t value = peek(bits) >> 1 >> (63 - count);
    bits->at += count;
    return value;
}

static inline int32_t take_signed(Bits *bits, int count) {
    return count ? (int32_t)(take(bits, count) << (32 - count)) >> (32 - count) : 0;
}

/* The number of 0 bits before the next 1. */
static uint32_t take_unary(Bits *bits) {
    uint32_t zeros = 0;
    while (!take(bits, 1) && bits->at <= 8 * bits->size) zeros++;
    return zeros;
}

static inline int32_t unfolded(uint32_t value) { return (int32_t)((value >> 1) ^ -(value & 1)); }

static void take_rice(Bits *shared, int parameter, int32_t *out, int32_t *end) {
    Bits bits = *shared;
    while (out < end) {
        uint64_t word = peek(&bits);
        int used = 0;
        for (int code = 0; code < 4 && out < end; code++) {
            int zeros = __builtin_clzll(word | 1), length = zeros + 1 + parameter;
            if (used + length > PEEKED) break;
            /* The bits that are taken include the 1 that ends the zeros, which stands for one more of them. */
            *out++ = unfolded((uint32_t)(word >> (64 - length)) + ((uint32_t)(zeros - 1) << parameter));
            word <<= length, used += length;
        }
        bits.at += used;
        if (!used) {
            uint32_t high = take_unary(&bits) << parameter;
            *out++ = unfolded(high | take(&bits, parameter));
        }
    }
    *shared = bits;
}

static int take_residuals(Bits *bits, int32_t *out, int count, int order) {
    int method = take(bits, 2), halvings = take(bits, 4), each = count >> halvings;
    if (method > 1 || each << halvings != count || each < order) return 0;
    for (int start = order, stop = each; stop <= count; start = stop, stop += each) {
        int parameter = take(bits, 4 + method);
        if (parameter != (16 << method) - 1) take_rice(bits, parameter, out + start, out + stop);
        else for (int width = take(bits, 5), i = start; i < stop; i++) out[i] = take_signed(bits, width);
    }
    return 1;
}

/* Adds to each residual what the samples before it predict. The newest comes last, as it is the last to be ready. */
static inline void predict(int32_t *restrict out, int count, const int64_t *restrict weights, int order, int shift) {
    int64_t newest = order ? out[order - 1] : 0;
    for (int i = order; i < count; i++) {
        int64_t sum = 0;
        _Pragma("GCC unroll 12") for (int j = order - 1; j > 0; j--) sum += weights[j] * out[i - 1 - j];
        newest = out[i] = (int32_t)(out[i] + ((sum + weights[0] * newest) >> shift));
    }
}

static int take_subframe(Bits *bits, int32_t *out, int count, int width) {
    static const int FIXED[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
    int kind = take(bits, 7);
    uint32_t wasted = take(bits, 1) ? take_unary(bits) + 1 : 0;
    if (wasted >= (uint32_t)width || kind > 63 || (kind > 1 && kind < 8) || (kind > 12 && kind < 32)) return 0;
    int order = kind >= 32 ? kind - 31 : kind >= 8 ? kind - 8 : kind ? count : 1, shift = 0;
    if (order > count) return 0;
    for (int i = 0; i < order; i++) out[i] = take_signed(bits, width - wasted);
    for (int i = 1; !kind && i < count; i++) out[i] = out[0];
    if (kind >= 8) {
        int64_t weights[32] = {0};
        int precision = kind >= 32 ? take(bits, 4) + 1 : 0;
        if (precision == 16 || (precision && (shift = take_signed(bits, 5)) < 0)) return 0;
        for (int j = 0; j < order; j++) weights[j] = precision ? take_signed(bits, precision) : FIXED[order][j];
        if (!take_residuals(bits, out, count, order)) return 0;
        switch (order) { /* With a constant order, the weights stay in registers. */
#define ORDER(n) case n: predict(out, count, weights, n, shift); break;
            ORDER(1) ORDER(2) ORDER(3) ORDER(4) ORDER(5) ORDER(6) ORDER(7) ORDER(8) ORDER(9) ORDER(10) ORDER(11) ORDER(12)
            default: predict(out, count, weights, order, shift);
        }
    }
    for (int i = 0; wasted && i < count; i++) out[i] = (int32_t)((uint32_t)out[i] << wasted);
    return 1;
}

static uint16_t CRC[8][256]; /* CRC[n][b]: of the byte b with n zero bytes after it */

static uint16_t checksum(const uint8_t *data, const uint8_t *end) {
    uint16_t crc = 0;
    for (; end - data >= 8; data += 8)
        crc = CRC[7][data[0] ^ crc >> 8] ^ CRC[6][data[1] ^ (crc & 255)] ^ CRC[5][data[2]] ^ CRC[4][data[3]] ^
              CRC[3][data[4]] ^ CRC[2][data[5]] ^ CRC[1][data[6]] ^ CRC[0][data[7]];
    for (; data < end; data++) crc = (uint16_t)(crc << 8) ^ CRC[0][*data ^ crc >> 8];
    return crc;
}

typedef struct {
    int rate, channels, width;
    long long first_frame, first_sample; /* where in the file's sound these frames begin */
    int64_t frames, samples;             /* decoded so far */
} Stream;

/* Reads a frame's header, and returns its samples for each channel, or 0 if it is not the stream's next. */
static int take_header(Bits *bits, const Stream *stream, int *assignment) {
    static const int RATES[12] = {0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000};
    static const int WIDTHS[8] = {0, 8, 12, -1, 16, 20, 24, 32};
    if (take(bits, 15) != 0x7FFC) return 0;
    int counts_samples = take(bits, 1), size = take(bits, 4), rate = take(bits, 4);
    *assignment = take(bits, 4);
    int width = WIDTHS[take(bits, 3)], reserved = take(bits, 1), ones = 0;
    while (ones < 7 && take(bits, 1)) ones++; /* The number is coded as UTF-8 codes a character. */
    int64_t number = ones == 7 ? take(bits, 1) : take(bits, 7 - ones);
    for (int i = 1; i < ones; i++) number = number << 6 | (take(bits, 8) & 63);
    int count = size > 7 ? 1 << size : size > 5 ? (int)take(bits, size == 6 ? 8 : 16) + 1 : size > 1 ? 144 << size : 192 * size;
    rate = rate < 12 ? RATES[rate] : rate == 12 ? (int)take(bits, 8) * 1000 : rate == 15 ? -1 : (int)take(bits, 16) * (rate == 14 ? 10 : 1);
    bits->at += 8; /* its own checksum, which the frame's covers */
    int channels = *assignment < 8 ? *assignment + 1 : *assignment < 11 ? 2 : 0;
    int fits = !reserved && (!rate || rate == stream->rate) && (!width || width == stream->width);
    int64_t next = counts_samples ? stream->first_sample + stream->samples : stream->first_frame + stream->frames;
    return fits && channels == stream->channels && number == next ? count : 0;
}

static int take_frame(Bits *bits, Stream *stream, int32_t *scratch, float *out, int64_t total) {
    size_t start = bits->at >> 3;
    int assignment, count = take_header(bits, stream, &assignment), channels = stream->channels;
    if (!count || count > total - stream->samples) return 0;
    for (int channel = 0; channel < channels; channel++) {
        int is_difference = assignment >= 8 && channel == (assignment != 9);
        if (!take_subframe(bits, scratch + channel * count, count, stream->width + is_difference)) return 0;
    }
    bits->at = (bits->at + 7) / 8 * 8 + 16;
    if (bits->at > 8 * bits->size || checksum(bits->data + start, bits->data + bits->at / 8)) return 0;
    for (int i = 0; assignment >= 8 && i < count; i++) { /* left and difference, difference and right, or mean and difference */
        int64_t first = scratch[i], second = scratch[count + i];
        int64_t left = assignment == 8 ? first : assignment == 9 ? first + second : (2 * first + (second & 1) + second) >> 1;
        scratch[i] = (int32_t)left, scratch[count + i] = (int32_t)(assignment == 9 ? second : left - second);
    }
    uint32_t beyond = 0; /* A faulty encoder gives a sound checksum too, and samples that are too large. */
    for (int i = 0; i < channels * count; i++) beyond |= ((uint32_t)scratch[i] + (1u << (stream->width - 1))) >> stream->width;
    if (beyond) return 0;
    float scale = 1.0f / (float)(1 << (stream->width - 1));
    for (int channel = 0; channel < channels; channel++)
        for (int i = 0; i < count; i++) out[channel * total + stream->samples + i] = (float)scratch[channel * count + i] * scale;
    stream->frames++, stream->samples += count;
    return 1;
}

static PyObject *py_flac(PyObject *module, PyObject *args) {
    Py_buffer frames, out;
    Stream stream = {0};
    if (!PyArg_ParseTuple(args, "y*iiiw*|LL", &frames, &stream.rate, &stream.channels, &stream.width, &out,
                          &stream.first_frame, &stream.first_sample))
        return NULL;
    int is_sound = stream.channels >= 1 && stream.channels <= 8 && stream.width >= 4 && stream.width <= 24;
    int64_t total = is_sound ? out.len / 4 / stream.channels : 0;
    int32_t *scratch = is_sound ? malloc(4 * stream.channels * (total < LARGEST_BLOCK ? total + 1 : LARGEST_BLOCK)) : NULL;
    Bits bits = {frames.buf, frames.len, 0};
    Py_BEGIN_ALLOW_THREADS
    while ((is_sound = is_sound && scratch) && bits.at < 8 * bits.size) is_sound = take_frame(&bits, &stream, scratch, out.buf, total);
    Py_END_ALLOW_THREADS
    free(scratch);
    PyBuffer_Release(&frames);
    PyBuffer_Release(&out);
    return PyBool_FromLong(is_sound && stream.samples == total);
}

/* The samples of the frame whose header is at `data`, and in `first` their start, or 0 if its checksum is wrong. */
static int header_at(const uint8_t *data, size_t left, int block, long long *first) {
    uint8_t header[16] = {0}, crc = 0;
    memcpy(header, data, left < 16 ? left : 16);
    int ones = 0, size = header[2] >> 4, rate = header[2] & 15, end = 5;
    while (ones < 8 && header[4] << ones & 0x80) ones++;
    if (ones == 1 || ones == 8) return 0;
    long long number = header[4] & 0x7F >> ones;
    while (end < 4 + ones) number = number << 6 | (header[end++] & 63);
    int count = size > 7 ? 1 << size : size > 5 ? header[end++] : size > 1 ? 144 << size : 192 * size;
    if (size == 7) count = count << 8 | header[end++];
    end += rate == 12 ? 1 : rate == 13 || rate == 14 ? 2 : 0;
    for (int i = 0; i <= end; i++) {
        crc ^= header[i];
        for (int bit = 0; bit < 8; bit++) crc = (uint8_t)(crc << 1) ^ (crc >> 7 ? 7 : 0);
    }
    *first = header[1] & 1 ? number : number * block;
    return crc ? 0 : count + (size == 6 || size == 7);
}

static PyObject *py_flac_headers(PyObject *module, PyObject *args) {
    const uint8_t *data, *model;
    Py_ssize_t size, model_size;
    int block;
    if (!PyArg_ParseTuple(args, "y#y#i", &data, &size, &model, &model_size, &block)) return NULL;
    PyObject *found = PyList_New(0);
    const uint8_t *at = data, *end = data + (model_size >= 4 && size > 5 ? size - 5 : 0);
    for (; found && at < end && (at = memchr(at, 0xFF, end - at)); at++) {
        if (at[1] != model[1] || (at[2] ^ model[2]) & 15 || (at[3] ^ model[3]) & 15) continue;
        long long first;
        int count = header_at(at, data + size - at, block, &first);
        if (!count) continue;
        PyObject *frame = Py_BuildValue("nLL", (Py_ssize_t)(at - data), first, first + count);
        if (!frame || PyList_Append(found, frame)) Py_CLEAR(found);
        Py_XDECREF(frame);
    }
    return found;
}

static PyObject *py_pcm(PyObject *module, PyObject *args) {
    Py_buffer data, out;
    if (!PyArg_ParseTuple(args, "y*w*", &data, &out)) return NULL;
    const uint8_t *restrict bytes = data.buf;
    float *restrict samples = out.buf;
    Py_ssize_t count = Py_MIN(data.len / 2, out.len / 4);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) samples[i] = (int16_t)(bytes[2 * i] | bytes[2 * i + 1] << 8) * (1.0f / 32768);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"flac", py_flac, METH_VARARGS, NULL}, {"flac_headers", py_flac_headers, METH_VARARGS, NULL},
    {"pcm", py_pcm, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static int prepare(PyObject *module) {
    static int done; /* A second import must not write to tables that are in use. */
    if (done++) return 0;
    for (int byte = 0; byte < 256; byte++) {
        uint16_t crc = byte << 8;
        for (int bit = 0; bit < 64; bit++) {
            crc = (uint16_t)(crc << 1) ^ (crc >> 15 ? 0x8005 : 0);
            if (bit % 8 == 7) CRC[bit / 8][byte] = crc;
        }
    }
    return 0;
}

MODULE(_lossless, methods, {Py_mod_exec, prepare}, LAST_SLOTS)
