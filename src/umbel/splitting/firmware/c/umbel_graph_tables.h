/* The form of a node's tables for a graph of layers.
 *
 * Each tensor has a stage, in which a node first does its tasks and then follows its routes. Both
 * tables are in the order of the stages, and end with an entry of stage NO_STAGE. */
#include "umbel_flash.h"

enum { NO_STAGE = 255 };

/* All columns of some rows and channels of a tensor. `bottom` and `end` are not included. */
struct region {
    int16_t top, bottom, first, end;
};

/* A part of the arena that holds a region, from row `top` and channel `first` on. */
struct buffer {
    uint32_t offset;
    int16_t top, first, columns, channels;
};

/* The cells of an input with `extent` rows (or columns) that one output reads. */
struct window {
    int16_t extent, size, stride, dilation, padding;
};

enum task_kind { SENSE, COPY, CONVOLVE, MAX_POOL, AVERAGE_POOL, MEAN, ADD, MULTIPLY };

/* Computes a region of `out`. To convolve, its constants have a filter for each channel: a head,
 * and then weights by row, column and `depth` input channels. A head is the bias, and in int8 also
 * a multiplier (4 bytes) and a shift (1). In int8, ADD has three heads, and MEAN and MULTIPLY one. */
struct task {
    struct buffer out, in, other;
    struct region region;
    struct window rows, columns;
    int16_t depth, channels_per_group;
    umbel_value low, high;
    int8_t zero_point, in_zero_point, other_zero_point;
    uint8_t rounds_twice, kind, stage;
};

/* Where several peers hear one broadcast, the first has a route that SENDS, and the rest AWAITS. */
enum route_role { RECEIVES, SENDS, AWAITS };

/* A region travels in `parts` packets. When received, they have the bits from `first_bit` on. */
struct route {
    struct buffer buffer;
    struct region region;
    uint16_t first_part, parts, first_bit;
    uint8_t peer, role, stage;
};
