/* The layers. In int8, they give what LiteRT's reference kernels give. */

static umbel_value arena[ARENA_VALUES];

static umbel_value *at(const struct buffer *buffer, int row, int column, int channel) {
    size_t cell = (size_t)(row - buffer->top) * (size_t)buffer->columns + (size_t)column;
    size_t depth = (size_t)(channel - buffer->first);
    return arena + (size_t)buffer->offset + cell * (size_t)buffer->channels + depth;
}

/* Arithmetic */

#if UMBEL_INT8

enum { HEAD_BYTES = 9, ADD_HEADROOM_BITS = 20, BLOCK = 16 };

struct head {
    int32_t bias, multiplier;
    uint8_t shift;
};

static flash_address read_head(struct head *head, flash_address from) {
    READ(head->bias, from);
    READ(head->multiplier, from + 4);
    head->shift = READ_BYTE(from + 8);
    return from + HEAD_BYTES;
}

/* Multiply by multiplier / 2^shift. A first rounding takes halves up, and the last away from 0. */
static int64_t rescale(const struct task *task, const struct head *head, int32_t sum) {
    int64_t product = (int64_t)sum * head->multiplier;
    uint8_t shift = head->shift;
    if (task->rounds_twice && shift > 31) {
        product = (product + (INT32_C(1) << 30)) >> 31;
        shift = (uint8_t)(shift - 31);
    } else if (task->rounds_twice) {
        return ((product >> (shift - 1)) + 1) >> 1;
    }
    return (((product - (product < 0)) >> (shift - 1)) + 1) >> 1;
}

static umbel_value clamp(const struct task *task, int64_t value) {
    return (umbel_value)(value < task->low ? task->low : value > task->high ? task->high : value);
}

static umbel_value finish(const struct task *task, const struct head *head, int32_t sum) {
    return clamp(task, rescale(task, head, sum) + task->zero_point);
}

static inline int32_t products(const int8_t *values, int8_t zero_point, flash_address weights,
                               size_t count) {
    int32_t sum = 0;
#if defined __GNUC__ && __GNUC__ >= 8
#pragma GCC unroll 1 /* unrolled, it would not be vectorised */
#endif
    for (size_t i = 0; i < count; i++)
        sum += (int16_t)(values[i] - zero_point) * (int16_t)(int8_t)READ_BYTE(weights + i);
    return sum;
}

/* Compilers use vector instructions more readily for blocks of a fixed size. */
static inline int32_t dot(const int8_t *values, int8_t zero_point, flash_address weights, size_t count) {
    int32_t sum = 0;
#ifndef __OPTIMIZE_SIZE__
    for (; count >= BLOCK; count -= BLOCK, values += BLOCK, weights += BLOCK)
        sum += products(values, zero_point, weights, BLOCK);
#endif
    return sum + products(values, zero_point, weights, count);
}

#else

struct head {
    float bias;
};

static flash_address read_head(struct head *head, flash_address from) {
    READ(head->bias, from);
    return from + sizeof head->bias;
}

static float clamp(const struct task *task, float value) {
    return value < task->low ? task->low : value > task->high ? task->high : value;
}

#define finish(task, head, sum) clamp(task, sum)

static float dot(const float *values, int8_t zero_point, flash_address weights, size_t count) {
    float sum = 0, weight;
    (void)zero_point;
    for (size_t i = 0; i < count; i++, weights += sizeof weight) {
        READ(weight, weights);
        sum += values[i] * weight;
    }
    return sum;
}

#endif

/* Windows */

/* The part of a window that lies inside the input: `count` taps from tap `first` on, which reads
 * the input's row (or column) `start`. */
struct taps {
    int first, count, start;
};

static struct taps taps_of(const struct window *window, int output) {
    int gap = window->dilation;
    struct taps taps = {0, window->size, output * window->stride - window->padding};
    for (; taps.count && taps.start < 0; taps.count--, taps.first++) taps.start += gap;
    while (taps.count && taps.start + (taps.count - 1) * gap >= window->extent) taps.count--;
    return taps;
}

/* Layers */

static umbel_sum filter_sum(const struct task *task, flash_address weights, int first_channel,
                            const struct taps *rows, const struct taps *columns) {
    size_t depth = (size_t)task->depth;
    size_t column_gap = (size_t)task->columns.dilation * (size_t)task->in.channels;
    size_t row_bytes = (size_t)task->columns.size * depth * sizeof(umbel_value);
    umbel_sum sum = 0;
    if (!columns->count) return 0;
    weights += (size_t)rows->first * row_bytes + (size_t)columns->first * depth * sizeof(umbel_value);
    for (int i = 0; i < rows->count; i++, weights += row_bytes) {
        const umbel_value *values =
            at(&task->in, rows->start + i * task->rows.dilation, columns->start, first_channel);
        size_t taps = (size_t)columns->count;
        if (column_gap == depth) /* the row's taps lie side by side */
            sum += dot(values, task->in_zero_point, weights, taps * depth);
        else if (depth == 1)
            for (size_t j = 0; j < taps; j++)
                sum += dot(values + j * column_gap, task->in_zero_point,
                           weights + j * sizeof(umbel_value), 1);
        else
            for (size_t j = 0; j < taps; j++)
                sum += dot(values + j * column_gap, task->in_zero_point,
                           weights + j * depth * sizeof(umbel_value), depth);
    }
    return sum;
}

static void convolve(const struct task *task, flash_address filters) {
    size_t weight_count = (size_t)task->rows.size * (size_t)task->columns.size * (size_t)task->depth;
    for (int channel = task->region.first; channel < task->region.end; channel++) {
        struct head head;
        flash_address weights = read_head(&head, filters);
        int first_channel = channel / task->channels_per_group * task->depth;
        for (int row = task->region.top; row < task->region.bottom; row++) {
            struct taps rows = taps_of(&task->rows, row);
            umbel_value *out = at(&task->out, row, 0, channel);
            for (int column = 0; column < task->out.columns; column++) {
                struct taps columns = taps_of(&task->columns, column);
                umbel_sum sum = head.bias + filter_sum(task, weights, first_channel, &rows, &columns);
                out[(size_t)column * (size_t)task->out.channels] = finish(task, &head, sum);
            }
        }
        filters = weights + weight_count * sizeof(umbel_value);
    }
}

static umbel_value pool(const struct task *task, flash_address heads, int row, int column,
                        int channel) {
    struct taps rows = taps_of(&task->rows, row), columns = taps_of(&task->columns, column);
    umbel_sum sum = 0, count = (umbel_sum)rows.count * (umbel_sum)columns.count;
    umbel_value most = task->low;
    for (int i = 0; i < rows.count; i++)
        for (int j = 0; j < columns.count; j++) {
            umbel_value value = *at(&task->in, rows.start + i, columns.start + j, channel);
            sum += value;
            if (value > most) most = value;
        }
    if (task->kind == MAX_POOL) return clamp(task, most);
#if UMBEL_INT8
    struct head head;
    if (task->kind == AVERAGE_POOL) return clamp(task, (sum + (sum > 0 ? count : -count) / 2) / count);
    read_head(&head, heads);
    return finish(task, &head, sum - count * task->in_zero_point);
#else
    (void)heads;
    if (task->kind == MEAN) count = (float)task->rows.size * task->columns.size;
    return clamp(task, sum / count);
#endif
}

static umbel_value combine(const struct task *task, flash_address heads, umbel_value left,
                           umbel_value right) {
#if UMBEL_INT8
    const int32_t headroom = INT32_C(1) << ADD_HEADROOM_BITS;
    struct head head;
    heads = read_head(&head, heads);
    if (task->kind == MULTIPLY)
        return finish(task, &head, (int32_t)(left - task->in_zero_point) * (right - task->other_zero_point));
    int32_t sum = (int32_t)rescale(task, &head, (left - task->in_zero_point) * headroom);
    heads = read_head(&head, heads);
    sum += (int32_t)rescale(task, &head, (right - task->other_zero_point) * headroom);
    read_head(&head, heads);
    return finish(task, &head, sum);
#else
    (void)heads;
    return clamp(task, task->kind == ADD ? left + right : left * right);
#endif
}

/* Where a value of a region stands in a list of them that is in the order of the model's file. */
static size_t place_in(const struct region *region, int columns, bool is_channels_first, int row,
                       int column, int channel) {
    size_t cells = (size_t)(region->bottom - region->top) * (size_t)columns;
    size_t cell = (size_t)(row - region->top) * (size_t)columns + (size_t)column;
    size_t depth = (size_t)(channel - region->first);
    if (is_channels_first) return depth * cells + cell;
    return cell * (size_t)(region->end - region->first) + depth;
}

static umbel_value compute_value(const struct task *task, flash_address heads,
                                 const umbel_value *sensed, int row, int column, int channel) {
    switch (task->kind) {
    case SENSE:
        return sensed[place_in(&task->region, task->out.columns, INPUT_IS_CHANNELS_FIRST, row,
                               column, channel)];
    case COPY:
        return *at(&task->in, row, column, channel);
    case ADD:
    case MULTIPLY:
        return combine(task, heads, *at(&task->in, row, column, channel),
                       *at(&task->other, row, column, channel));
    default:
        return pool(task, heads, row, column, channel);
    }
}

static void do_task(const struct task *task, flash_address constants, const umbel_value *sensed) {
    if (task->kind == CONVOLVE) {
        convolve(task, constants);
        return;
    }
    for (int row = task->region.top; row < task->region.bottom; row++)
        for (int column = 0; column < task->out.columns; column++)
            for (int channel = task->region.first; channel < task->region.end; channel++)
                *at(&task->out, row, column, channel) =
                    compute_value(task, constants, sensed, row, column, channel);
}
