/* Draws a transform's random parameters: from a program, an image's size and a seed to a list of actions.
 *
 * A program is a tree of operations, laid out as doubles: [kind, length, number of values, values..., children...].
 * operations.py writes it, and says what the values are. An action is an operation with nothing left to chance.
 * Stored seeds rest on the order of the draws here.
 */
#ifndef SHARDLINE_DRAW_H
#define SHARDLINE_DRAW_H

#include "picture.h"

/* The first two lines occur only in programs. The others are also actions. */
#define EACH_KIND(X)                                                                                      \
    X(SEQUENCE) X(CHOICE) X(AMOUNT) X(RESIZED_CROP) X(FIT) X(KEEP_RATIO) X(WINDOW) X(PAD_UP_TO)           \
    X(ROTATE) X(SHEAR) X(TRANSLATE) X(AFFINE)                                                             \
    X(CROP) X(RESIZE) X(FLIP_X) X(FLIP_Y) X(PAD) X(WARP) X(ERASE) X(BLUR) X(BOX_BLUR) X(SHARPNESS)        \
    X(SATURATION) X(HUE) X(GREY) X(CONTRAST) X(BRIGHTNESS) X(INVERT) X(POSTERIZE) X(SOLARIZE)             \
    X(SOLARIZE_ADD) X(AUTOCONTRAST) X(EQUALIZE)
#define AS_ENUM(name) name,
typedef enum { EACH_KIND(AS_ENUM) KINDS } Kind;

enum { MOST_VALUES = 16, MOST_ACTIONS = 256, MOST_CHOICES = 256, ATTEMPTS = 10 };
enum { BORDER_VALUES = 5, SAMPLING_VALUES = 7, PAINT_VALUES = 8 };
static const double RADIANS = 3.14159265358979323846 / 180;

/* The values of an action:
 *   CROP    left, top, width, height                  RESIZE  width, height, filter
 *   PAD     left, top, right, bottom, Border          ERASE   left, top, width, height, seed, Paint
 *   WARP    width, height, the 2 x 3 matrix from output to input, Sampling
 * and otherwise the latest AMOUNT, followed by the operation's own values.
 */
typedef struct {
    Kind kind;
    double values[MOST_VALUES];
} Action;

typedef struct {
    uint64_t state;
    double amount;
    int width, height; /* after the actions so far */
    Status status;
    int count;
    Action actions[MOST_ACTIONS];
} Draw;

/* SplitMix64, as in hashing.py. */
static uint64_t next_bits(uint64_t *state) {
    uint64_t z = *state += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

static double uniform(Draw *d) { return (double)(next_bits(&d->state) >> 11) * 0x1p-53; }
static double between(Draw *d, double low, double high) { return low + (high - low) * uniform(d); }
static int up_to(Draw *d, double last) { return (int)(uniform(d) * (last + 1)); }
static double within(double value, double low, double high) { return fmin(fmax(value, low), high); }

static double normal(Draw *d) {
    double radius = sqrt(-2 * log(1 - uniform(d)));
    return radius * cos(360 * RADIANS * uniform(d));
}

static void set_size(Draw *d, double width, double height) {
    if (width > LONGEST || height > LONGEST) d->status = TOO_LARGE;
    else if (!(width >= 1 && height >= 1)) d->status = TOO_SMALL;
    else d->width = (int)width, d->height = (int)height;
}

static void add(Draw *d, Kind kind, const double *first, int count, const double *more, int more_count) {
    if (d->count == MOST_ACTIONS) {
        d->status = WRONG_SHAPE;
        return;
    }
    Action *action = &d->actions[d->count++];
    *action = (Action){kind, {0}};
    for (int i = 0; i < count + more_count && i < MOST_VALUES; i++)
        action->values[i] = i < count ? first[i] : more[i - count];
}

static void add_crop(Draw *d, int left, int top, int width, int height) {
    add(d, CROP, (double[]){left, top, width, height}, 4, NULL, 0);
    set_size(d, width, height);
}

static void add_resize(Draw *d, double width, double height, double filter) {
    add(d, RESIZE, (double[]){width, height, filter}, 3, NULL, 0);
    set_size(d, width, height);
}

static void add_pad(Draw *d, double left, double top, double right, double bottom, const double *border) {
    if (left + top + right + bottom == 0) return;
    add(d, PAD, (double[]){left, top, right, bottom}, 4, border, BORDER_VALUES);
    set_size(d, d->width + left + right, d->height + top + bottom);
}

static void add_warp(Draw *d, double width, double height, const double m[6], const double *sampling) {
    add(d, WARP, (double[]){width, height, m[0], m[1], m[2], m[3], m[4], m[5]}, 8, sampling, SAMPLING_VALUES);
    set_size(d, width, height);
}

/* A region with an area and a ratio in the bounds, or else the largest central one whose ratio is allowed. */
static void draw_region(Draw *d, const double *area, const double *ratio) {
    int width = d->width, height = d->height;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        double pixels = (double)width * height * between(d, area[0], area[1]);
        double shape = exp(between(d, log(ratio[0]), log(ratio[1])));
        double w = rint(sqrt(pixels * shape)), h = rint(sqrt(pixels / shape));
        if (w >= 1 && w <= width && h >= 1 && h <= height) {
            int left = up_to(d, width - w);
            add_crop(d, left, up_to(d, height - h), (int)w, (int)h);
            return;
        }
    }
    double w = width, h = height;
    if (w / h < ratio[0]) h = fmax(1, rint(w / ratio[0]));
    else if (w / h > ratio[1]) w = fmax(1, rint(h * ratio[1]));
    add_crop(d, (int)((width - w) / 2), (int)((height - h) / 2), (int)w, (int)h);
}

static void draw_resized_crop(Draw *d, const double *v) {
    int heads = uniform(d) < 0.5;
    draw_region(d, v + 3, v + 5);
    add_resize(d, v[0], v[1], v[2]);
    if (heads && v[7]) add(d, FLIP_X, NULL, 0, NULL, 0);
}

static void draw_fit(Draw *d, double side, double longest, double filter) {
    double shorter = least(d->width, d->height), longer = most(d->width, d->height);
    double other = floor(side * longer / shorter);
    if (!side) side = floor(longest * shorter / longer), other = longest;
    else if (longest && other > longest) side = floor(longest * side / other), other = longest;
    if (d->width <= d->height) add_resize(d, side, other, filter);
    else add_resize(d, other, side, filter);
}

static void draw_keep_ratio(Draw *d, const double *v) {
    double across = d->width / v[0], down = d->height / v[1], longest = v[3], scale = 1, aspect = 1;
    double ratio = fmax(across, down) * longest + fmin(across, down) * (1 - longest);
    if (uniform(d) < v[4]) scale = v[7] ? 1 / sqrt(between(d, v[5], v[6])) : between(d, v[5], v[6]);
    if (uniform(d) < v[8]) aspect = sqrt(exp(between(d, log(v[9]), log(v[10]))));
    add_resize(d, fmax(1, rint(d->width * (scale * aspect) / ratio)),
               fmax(1, rint(d->height * (scale / aspect) / ratio)), v[2]);
}

/* torchvision rounds a central crop to even, and pads less before than after. */
static int window_start(Draw *d, int spare, int random) {
    if (random) return spare < 0 ? -up_to(d, -spare) : up_to(d, spare);
    return spare < 0 ? spare / 2 : (int)rint(spare / 2.0);
}

static void draw_window(Draw *d, int width, int height, int random, int may_pad, const double *border) {
    if (!may_pad && (width > d->width || height > d->height)) {
        d->status = TOO_SMALL;
        return;
    }
    int left = window_start(d, d->width - width, random), top = window_start(d, d->height - height, random);
    add_crop(d, most(left, 0), most(top, 0), least(width, d->width), least(height, d->height));
    left = most(-left, 0), top = most(-top, 0);
    add_pad(d, left, top, width - d->width - left, height - d->height - top, border);
}

/* Completes a matrix so that the input's point (x, y) goes to the output's (to_x, to_y). */
static void anchor(double m[6], double x, double y, double to_x, double to_y) {
    m[2] = m[0] * -to_x + m[1] * -to_y + x;
    m[5] = m[3] * -to_x + m[4] * -to_y + y;
}

static double centre_or(double given, int side) { return isnan(given) ? side / 2.0 : given; }

/* The pixels that a rotated side reaches into. */
static double expanded(int side, double reach) { return ceil((side + reach) / 2) - floor((side - reach) / 2); }

static void draw_rotation(Draw *d, int expand, const double *centre, const double *sampling) {
    double c = rint(cos(d->amount * RADIANS) * 1e15) / 1e15, s = rint(sin(d->amount * RADIANS) * 1e15) / 1e15;
    double m[6] = {c, -s, 0, s, c, 0}, width = d->width, height = d->height;
    if (expand) {
        width = c ? expanded(d->width, fabs(c) * d->width + fabs(s) * d->height) : d->height;
        height = c ? expanded(d->height, fabs(s) * d->width + fabs(c) * d->height) : d->width;
    }
    double x = centre_or(centre[0], d->width), y = centre_or(centre[1], d->height);
    anchor(m, x, y, x + (width - d->width) / 2, y + (height - d->height) / 2);
    add_warp(d, width, height, m, sampling);
}

/* The inverse of: shear along x, shear along y, rotate, scale, and shift. */
static void draw_affine(Draw *d, const double *v) {
    double angle = between(d, v[0], v[1]) * RADIANS;
    double right = rint(between(d, -v[2], v[2]) * d->width), down = rint(between(d, -v[3], v[3]) * d->height);
    double scale = between(d, v[4], v[5]), along_x = tan(between(d, v[6], v[7]) * RADIANS);
    double along_y = tan(between(d, v[8], v[9]) * RADIANS), c = cos(angle) / scale, s = sin(angle) / scale;
    double m[6] = {0, 0, 0, along_y * c - s, along_y * s + c, 0};
    m[0] = c + along_x * m[3], m[1] = s + along_x * m[4];
    double x = centre_or(v[10], d->width), y = centre_or(v[11], d->height);
    anchor(m, x, y, x + right, y + down);
    add_warp(d, d->width, d->height, m, v + 12);
}

static void draw_erasing(Draw *d, const double *v) {
    int count = (int)v[0] + up_to(d, v[1] - v[0]);
    for (int patch = 0; patch < count; patch++)
        for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
            double pixels = (double)d->width * d->height * between(d, v[2], v[3]) / count;
            double shape = exp(between(d, log(v[4]), log(v[5])));
            double w = rint(sqrt(pixels / shape)), h = rint(sqrt(pixels * shape));
            if (w >= d->width || h >= d->height) continue;
            double left = up_to(d, d->width - w), top = up_to(d, d->height - h);
            add(d, ERASE, (double[]){left, top, w, h, (double)(next_bits(&d->state) >> 11)}, 5, v + 6, PAINT_VALUES);
            break;
        }
}

static void draw_amount(Draw *d, const double *v) {
    enum { UNIFORM, NORMAL, LATEST, BELOW_LATEST };
    double level = v[0] == NORMAL   ? v[1] + v[2] * normal(d)
                   : v[0] == LATEST ? d->amount
                                    : between(d, v[1], v[2] * (v[0] == BELOW_LATEST ? d->amount : 1));
    level = within(level, v[3], v[4]) * v[5];
    d->amount = within((v[6] ? trunc(level) : level) + v[7], v[8], v[9]);
}

static void draw_operation(Draw *d, const double *node);

static void draw_choice(Draw *d, int times, int again, const double *weights, int count) {
    char used[MOST_CHOICES] = {0};
    for (; times > 0 && count <= MOST_CHOICES; times--) {
        double total = 0;
        for (int i = 0; i < count; i++) total += used[i] ? 0 : weights[i];
        double mark = uniform(d) * total;
        const double *child = weights + count, *chosen = NULL;
        int number = 0;
        for (int i = 0; i < count && mark >= 0; i++, child += (size_t)child[1])
            if (!used[i] && weights[i] > 0) mark -= weights[i], chosen = child, number = i;
        used[number] = !again;
        if (chosen) draw_operation(d, chosen);
    }
}

static void draw_operation(Draw *d, const double *node) {
    const double *v = node + 3, *end = node + (size_t)node[1];
    int count = (int)node[2];
    double m[6] = {1, 0, 0, 0, 1, 0};
    if (d->status != DONE) return;
    switch ((Kind)node[0]) {
    case SEQUENCE:
        for (const double *child = v; child < end; child += (size_t)child[1]) draw_operation(d, child);
        break;
    case CHOICE: draw_choice(d, (int)v[0], (int)v[1], v + 2, count - 2); break;
    case AMOUNT: draw_amount(d, v); break;
    case RESIZED_CROP: draw_resized_crop(d, v); break;
    case RESIZE: add_resize(d, v[0], v[1], v[2]); break;
    case FIT: draw_fit(d, v[0], v[1], v[2]); break;
    case KEEP_RATIO: draw_keep_ratio(d, v); break;
    case WINDOW: draw_window(d, (int)v[0], (int)v[1], (int)v[2], (int)v[3], v + 4); break;
    case PAD: add_pad(d, v[0], v[1], v[2], v[3], v + 4); break;
    case PAD_UP_TO: {
        double across = fmax(v[0] - d->width, 0), down = fmax(v[1] - d->height, 0);
        add_pad(d, across, down, across, down, v + 2);
        break;
    }
    case ROTATE: draw_rotation(d, (int)v[0], v + 1, v + 3); break;
    case AFFINE: draw_affine(d, v); break;
    case SHEAR:
        m[v[0] ? 3 : 1] = d->amount;
        add_warp(d, d->width, d->height, m, v + 1);
        break;
    case TRANSLATE: {
        double shift = d->amount * (!v[1] ? 1 : v[0] ? d->height : d->width);
        m[v[0] ? 5 : 2] = v[2] ? trunc(shift) : shift;
        add_warp(d, d->width, d->height, m, v + 3);
        break;
    }
    case ERASE: draw_erasing(d, v); break;
    default: add(d, (Kind)node[0], &d->amount, 1, v, count);
    }
}

static Status draw(Draw *d, const double *program, int width, int height, uint64_t seed) {
    d->state = seed, d->amount = 0, d->count = 0, d->status = DONE;
    set_size(d, width, height);
    draw_operation(d, program);
    return d->status;
}

#endif
