/* Runs the image kernels without Python, so that they can be built for another processor, or with sanitizers.
 *
 * Each case on standard input is six 64-bit numbers (width, height, orientation, seed, whether to give floats, and the
 * program's bytes), then the program and the pixels. Standard output gets a status and a checksum for each.
 */
#include <stdio.h>

#include "actions.h"

static void *taken(size_t size) {
    void *data = malloc(size);
    if (!data || fread(data, 1, size, stdin) != size) exit(2);
    return data;
}

int main(void) {
    static Draw drawn;
    const Scaling scaling = {{0.017f, 0.018f, 0.019f}, {-2.1f, -2.0f, -1.8f}};
    prepare_warps();
    prepare_noise();
    for (int64_t head[6]; fread(head, sizeof head, 1, stdin);) {
        int width = (int)head[0], height = (int)head[1], turned = head[2] >= 5;
        double *program = taken((size_t)head[5]);
        Source source = {{taken((size_t)width * height * 3), width, height}, 0, 0, 1,
                         turned ? height : width, turned ? width : height, (int)head[2]};
        Canvas canvas = {.most_pixels = 1e7};
        uint64_t sum = 0;
        Status status = draw(&drawn, program, source.width, source.height, (uint64_t)head[3]);
        if (status == DONE) {
            size_t size = (size_t)drawn.width * drawn.height * 3 * (head[4] ? sizeof(float) : 1);
            uint8_t *out = malloc(size);
            status = render(&canvas, &source, &drawn, (Output){out, drawn.width, drawn.height, 3, head[4] ? &scaling : NULL});
            for (size_t i = 0; status == DONE && i < size; i++) sum = (sum ^ out[i]) * 0x100000001B3;
            free(out);
        }
        printf("%d %llx\n", status, (unsigned long long)sum);
        free_canvas(&canvas);
        free(program), free(source.pixels.data);
    }
    return 0;
}
