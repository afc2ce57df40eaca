/* Carries out a list of actions on an image's pixels. */
#ifndef SHARDLINE_ACTIONS_H
#define SHARDLINE_ACTIONS_H

#include "floats.h"
#include "warp.h"

/* Some of an image: its stored pixels from (left, top) on, made `shrink` times smaller. */
typedef struct {
    Picture pixels;
    int left, top, shrink;
    int width, height, orientation; /* of the whole image, upright */
} Source;

/* The image under work, and the table that is yet to be applied to it. */
typedef struct {
    Picture picture;
    Table table;
    int has_table, turn;
    Buffer buffers[2], spare;
    double most_pixels; /* in a picture that is larger than the output */
    size_t out_pixels;
} Canvas;

static void narrow(Axis *axis, int from, int size, int after_resize) {
    if (axis->reversed) from = axis->size - from - size;
    if (after_resize) axis->offset += from;
    else axis->start += from, axis->extent = axis->resized = size;
    axis->size = size;
}

/* Takes into the plan the crops and flips that lie around one resize. Returns the first action that is left. */
static const Action *gather(Plan *plan, const Action *action, const Action *end) {
    for (int resized = 0; action < end; action++) {
        const double *v = action->values;
        int flipped = plan->x.reversed || plan->y.reversed; /* Taking the nearest pixel is not symmetric. */
        if (action->kind == FLIP_X) plan->x.reversed ^= 1;
        else if (action->kind == FLIP_Y) plan->y.reversed ^= 1;
        else if (action->kind == CROP) {
            narrow(&plan->x, (int)v[0], (int)v[2], resized);
            narrow(&plan->y, (int)v[1], (int)v[3], resized);
        } else if (action->kind == RESIZE && !resized && !(flipped && v[2] >= NEAREST)) {
            plan->x.resized = plan->x.size = (int)v[0], plan->y.resized = plan->y.size = (int)v[1];
            plan->x.interpolation = plan->y.interpolation = (Interpolation)v[2];
            resized = 1;
        } else break;
    }
    return action;
}

/* Makes the other buffer the canvas's picture. The one before stays valid until the next call. */
static Status next_picture(Canvas *canvas, double width, double height) {
    if (width * height > fmax(canvas->most_pixels, (double)canvas->out_pixels)) return TOO_LARGE;
    canvas->picture = (Picture){NULL, (int)width, (int)height};
    canvas->picture.data = reserve(&canvas->buffers[canvas->turn ^= 1], pixels_in(canvas->picture) * 3);
    return canvas->picture.data ? DONE : NO_MEMORY;
}

static void apply_table(Canvas *canvas) {
    if (canvas->has_table) look_up(canvas->picture, &canvas->table);
    canvas->has_table = 0;
}

static uint8_t changed_value(Kind kind, int value, double amount, float mean) {
    switch (kind) {
    case INVERT: return (uint8_t)(255 - value);
    case POSTERIZE: return (uint8_t)(value & 0xFF00 >> (int)within(amount, 0, 8));
    case SOLARIZE: return (uint8_t)(value < amount ? value : 255 - value);
    case SOLARIZE_ADD: return value < 128 ? clipped(value + (int)amount) : (uint8_t)value;
    default: return (uint8_t)blended(mean, (float)value, (float)amount);
    }
}

/* For the kinds from CONTRAST on. */
static void extend_table(Canvas *canvas, const Action *action) {
    float mean = 0;
    if (action->kind == CONTRAST) apply_table(canvas), mean = mean_luma(canvas->picture, (int)action->values[1]);
    if (!canvas->has_table) clear_table(&canvas->table);
    canvas->has_table = 1;
    if (action->kind == AUTOCONTRAST || action->kind == EQUALIZE) {
        spread_values(canvas->picture, &canvas->table, action->kind == EQUALIZE);
        return;
    }
    uint8_t next[256];
    for (int i = 0; i < 256; i++) next[i] = changed_value(action->kind, i, action->values[0], mean);
    for (int c = 0; c < 3; c++) compose(&canvas->table, c, next);
}

static void erase(Picture picture, const double *v) {
    for (int y = 0; y < (int)v[3]; y++)
        for (int i = 0; i < (int)v[2] * 3; i++) row_of(picture, (int)v[1] + y)[(int)v[0] * 3 + i] = (uint8_t)v[7 + i % 3];
}

/* For the kinds from PAD to GREY. */
static Status change(Canvas *canvas, const Action *action) {
    const double *v = action->values;
    Picture in = canvas->picture;
    Status status = DONE;
    Kernel across, down;
    switch (action->kind) {
    case PAD:
        if ((status = next_picture(canvas, in.width + v[0] + v[2], in.height + v[1] + v[3])) == DONE)
            pad(in, canvas->picture, (int)v[0], (int)v[1], (Border)v[4], (uint8_t[]){v[5], v[6], v[7]});
        return status;
    case WARP: {
        Sampling how = {(Interpolation)v[8], (int)v[9], (int)v[10], {v[11], v[12], v[13]}};
        return (status = next_picture(canvas, v[0], v[1])) ? status : warp(in, canvas->picture, v + 2, how, &canvas->spare);
    }
    case SHARPNESS:
        if ((status = next_picture(canvas, in.width, in.height)) == DONE) sharpen(in, canvas->picture, v[0]);
        return status;
    case BLUR:
        across = gaussian(v[0], (int)v[1]), down = gaussian(v[0], (int)v[2]);
        return blur(in, &across, &down, REFLECT, &canvas->spare);
    case BOX_BLUR: across = three_boxes(v[0]); return blur(in, &across, &across, EDGE, &canvas->spare);
    case ERASE: erase(in, v); return DONE;
    case HUE: by_strips(in, shift_hue, v[0], (int)v[1]); return DONE;
    default: by_strips(in, saturate, action->kind == GREY ? 0 : v[0], (int)v[1]); return DONE;
    }
}

/* Leaves the result as the canvas's picture, without the late actions. That is `direct` if it is given and one
 * resampling does everything. */
static Status carry_out(Canvas *canvas, const Source *source, const Draw *drawn, uint8_t *direct) {
    const Action *end = drawn->actions + drawn->count;
    while (end > drawn->actions && is_late(end - 1)) end--;
    Plan plan = whole_plan(source->width, source->height);
    const Action *action = gather(&plan, drawn->actions, end);
    Status status = DONE;
    if (direct && action == end) canvas->picture = (Picture){direct, plan.x.size, plan.y.size};
    else if ((status = next_picture(canvas, plan.x.size, plan.y.size))) return status;
    plan = as_stored(plan, source->orientation, source->shrink);
    status = resample(&plan, source->pixels, source->left / source->shrink, source->top / source->shrink,
                      canvas->picture.data);
    for (canvas->has_table = 0; action < end && status == DONE;) {
        if (action->kind >= CONTRAST) {
            extend_table(canvas, action++);
            continue;
        }
        apply_table(canvas);
        if (action->kind >= PAD) {
            status = change(canvas, action++);
            continue;
        }
        Picture in = canvas->picture;
        plan = whole_plan(in.width, in.height);
        action = gather(&plan, action, end);
        if ((status = next_picture(canvas, plan.x.size, plan.y.size)) == DONE)
            status = resample(&plan, in, 0, 0, canvas->picture.data);
    }
    if (status == DONE) apply_table(canvas);
    return status;
}

/* Where one image goes: bytes as (height, width, channels), or with `scaling`, floats as (channels, height, width). */
typedef struct {
    void *data;
    int width, height, channels;
    const Scaling *scaling;
} Output;

static Status render(Canvas *canvas, const Source *source, const Draw *drawn, Output out) {
    if (drawn->width != out.width || drawn->height != out.height) return WRONG_SHAPE;
    size_t total = canvas->out_pixels = (size_t)out.width * out.height;
    Status status = carry_out(canvas, source, drawn, out.scaling || out.channels == 1 ? NULL : out.data);
    const uint8_t *pixels = canvas->picture.data;
    if (status != DONE || pixels == out.data) return status;
    if (out.scaling) {
        scale_to_planes(out.data, pixels, total, out.channels, out.scaling);
        for (const Action *action = drawn->actions; action < drawn->actions + drawn->count; action++)
            if (is_late(action))
                paint((float *)out.data + (size_t)action->values[1] * out.width + (size_t)action->values[0], out.width,
                      total, out.channels, action);
    } else if (out.channels == 3) memcpy(out.data, pixels, total * 3);
    else for (size_t i = 0; i < total; i++) ((uint8_t *)out.data)[i] = pixels[3 * i];
    return DONE;
}

static void free_canvas(Canvas *canvas) {
    free(canvas->buffers[0].data);
    free(canvas->buffers[1].data);
    free(canvas->spare.data);
}

#endif
