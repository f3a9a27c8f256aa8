/* The code of a node of a graph. The node's file includes it after its own tables.
 *
 * Stages share the arena, so a node may be sent a stage's values only when it is ready for them, and
 * must keep what it has sent until all have arrived. A receiver therefore broadcasts its PROGRESS
 * twice: when it is ready, and when it is complete. A lost report is made up for by an ASK, or by
 * the answer to a PROBE. Within a stage, nodes send in the order of their numbers. */
#include "umbel_kernels.h"
#include "umbel_packets.h"

#if defined __BYTE_ORDER__ && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the tables and the packets are little-endian"
#endif

enum { VALUES_PER_PACKET = (UMBEL_PACKET_BYTES - BODY) / sizeof(umbel_value), MAX_ASKS = 16 };
#define READY(stage) (2 * (stage) + 1)
#define COMPLETE(stage) (2 * (stage) + 2)

static uint8_t heard[MAX_AWAITED / 8 + 1], progress[UMBEL_NODES + 1];

static struct {
    uint16_t next_task, first_route, end_route;
    uint16_t missing, missing_from_lower; /* packets, and those from nodes with lower numbers */
    uint8_t stage;
    bool has_sent;
} now;

/* A loop over the routes of this stage. */
#define EACH_ROUTE(route) \
    for (uint16_t i = now.first_route; i != now.end_route && (LOAD(route, routes, i), true); i++)

/* Packets of values */

static size_t values_in(const struct route *route, uint16_t index) {
    const struct region *region = &route->region;
    size_t cells = (size_t)(region->bottom - region->top) * (size_t)route->buffer.columns;
    size_t left = cells * (size_t)(region->end - region->first) - (size_t)index * VALUES_PER_PACKET;
    return left < VALUES_PER_PACKET ? left : VALUES_PER_PACKET;
}

/* Copy the values of a route's packet number `index` between the arena and a packet's body. */
static void copy_values(const struct route *route, uint16_t index, uint8_t *body) {
    size_t width = (size_t)(route->region.end - route->region.first);
    size_t first = (size_t)index * VALUES_PER_PACKET, depth = first % width, cell = first / width;
    umbel_value *corner = at(&route->buffer, route->region.top, 0, route->region.first);
    for (size_t left = values_in(route, index); left; left--, body += sizeof(umbel_value)) {
        umbel_value *value = corner + cell * (size_t)route->buffer.channels + depth;
        if (route->role == RECEIVES) memcpy(value, body, sizeof *value);
        else memcpy(body, value, sizeof *value);
        if (++depth == width) depth = 0, cell++;
    }
}

static void send_values(const struct route *route, uint16_t index) {
    open_packets(now.stage, EVERY_PART);
    writer.part = (uint16_t)(route->first_part + index);
    writer.length = (uint8_t)(BODY + values_in(route, index) * sizeof(umbel_value));
    copy_values(route, index, outgoing + BODY);
    send_packet();
}

static bool is_heard(uint16_t bit) { return heard[bit / 8] >> bit % 8 & 1; }

static void report(uint8_t step) {
    progress[NODE] = step;
    send_control(PROGRESS, step);
}

/* Stages */

static void do_tasks(const umbel_value *sensed) {
    struct task task;
    for (; LOAD(task, tasks, now.next_task), task.stage == now.stage; now.next_task++)
        do_task(&task, constants_of(now.next_task), sensed);
}

static void open_stage(void) {
    struct route route;
    memset(heard, 0, sizeof heard);
    now.has_sent = false;
    now.first_route = now.end_route;
    for (; LOAD(route, routes, now.end_route), route.stage == now.stage; now.end_route++) {
        if (route.role != RECEIVES) continue;
        now.missing = (uint16_t)(now.missing + route.parts);
        if (route.peer + 1 <= NODE)
            now.missing_from_lower = (uint16_t)(now.missing_from_lower + route.parts);
    }
    if (now.missing) report((uint8_t)READY(now.stage));
}

static bool have_receivers_reached(uint8_t step) {
    struct route route;
    EACH_ROUTE(route) if (route.role != RECEIVES && progress[route.peer] < step) return false;
    return true;
}

/* Send if it is time to. Returns whether the node has nothing more to wait for in this stage. */
static bool exchange(void) {
    struct route route;
    if (!now.has_sent) {
        if (now.missing_from_lower || !have_receivers_reached((uint8_t)READY(now.stage))) return false;
        EACH_ROUTE(route)
            for (uint16_t index = 0; route.role == SENDS && index < route.parts; index++)
                send_values(&route, index);
        now.has_sent = true;
    }
    return !now.missing && have_receivers_reached((uint8_t)COMPLETE(now.stage));
}

/* A node stays in its last stage, so that it can send those values again without being told more. */
static void advance(void) {
    while (exchange() && now.stage != LAST_STAGE) {
        now.stage++;
        do_tasks(NULL);
        open_stage();
    }
}

static void begin(const umbel_value *sensed) {
    memset(&now, 0, sizeof now);
    memset(progress, 0, sizeof progress);
    do_tasks(sensed);
    open_stage();
    advance();
}

/* Receiving */

static void take_values(uint8_t length) {
    struct route route;
    EACH_ROUTE(route) {
        uint16_t index = (uint16_t)(get_word(incoming + PART) - route.first_part);
        uint16_t bit = (uint16_t)(route.first_bit + index);
        if (route.role != RECEIVES || route.peer != incoming[SENDER] || index >= route.parts ||
            is_heard(bit) || length != BODY + values_in(&route, index) * sizeof(umbel_value))
            continue;
        copy_values(&route, index, incoming + BODY);
        heard[bit / 8] |= (uint8_t)(1 << bit % 8);
        session.has_progressed = true;
        if (route.peer + 1 <= NODE) now.missing_from_lower--;
        if (--now.missing == 0) report((uint8_t)COMPLETE(now.stage));
    }
}

static void send_again(uint8_t length) {
    struct route route;
    for (uint8_t entry = BODY; entry + ASK_BYTES <= length; entry += ASK_BYTES) {
        if (incoming[entry] != NODE) continue;
        EACH_ROUTE(route) {
            uint16_t index = (uint16_t)(get_word(incoming + entry + 1) - route.first_part);
            if (route.role == SENDS && index < route.parts) send_values(&route, index);
        }
    }
}

static void handle(uint8_t length) {
    uint8_t kind = incoming[KIND], sender = incoming[SENDER], step = 0;
    if (sender > SINK || sender == NODE) return;
    if (kind == now.stage) take_values(length);
    if (kind == PROBE && get_word(incoming + PART) == NODE) report(progress[NODE]);
    if (kind == PROGRESS) step = incoming[PART];
    if (kind >= ASK) step = (uint8_t)READY(kind - ASK);
    if (kind == ASK + now.stage && now.has_sent) send_again(length);
    if (step > progress[sender]) progress[sender] = step;
    advance();
}

/* A sender from which nothing has come has probably not begun, so it is asked for only one packet. */
static void ask_for(const struct route *route) {
    uint16_t count = 1;
    for (uint16_t index = 0; index < route->parts; index++)
        if (is_heard((uint16_t)(route->first_bit + index))) count = route->parts;
    for (uint16_t index = 0; index < count && writer.part < MAX_ASKS; index++)
        if (!is_heard((uint16_t)(route->first_bit + index)))
            put_bits((uint32_t)(route->first_part + index) << 8 | route->peer, ASK_BYTES);
}

static void retry(void) {
    struct route route;
    open_packets((uint8_t)(ASK + now.stage), EVERY_PART);
    EACH_ROUTE(route) if (route.role == RECEIVES) ask_for(&route);
    close_packets();
    if (!now.has_sent || now.stage == LAST_STAGE) return;
    EACH_ROUTE(route)
        if (route.role != RECEIVES && progress[route.peer] < COMPLETE(now.stage))
            send_control(PROBE, route.peer);
}

#if NODE == SINK

#ifdef HEAD_SCALE
/* The model's own softmax, from int8 to int8. */
static void apply_head(umbel_value *values) {
    float most = SCORE_SCALE * values[0], total = 0;
    for (size_t i = 0; i < UMBEL_OUTPUTS; i++)
        if (SCORE_SCALE * values[i] > most) most = SCORE_SCALE * values[i];
    for (size_t i = 0; i < UMBEL_OUTPUTS; i++) total += expf(SCORE_SCALE * values[i] - most);
    for (size_t i = 0; i < UMBEL_OUTPUTS; i++) {
        float score = SCORE_SCALE * values[i] - most;
        float output = HEAD_IS_LOGARITHM ? score - logf(total) : expf(score) / total;
        float steps = roundf(output / HEAD_SCALE) + HEAD_ZERO_POINT;
        values[i] = (umbel_value)(steps < -128 ? -128 : steps > 127 ? 127 : steps);
    }
}
#endif

static bool take_outputs(umbel_value *outputs) {
    struct route route;
    const struct region whole = {0, OUTPUT_ROWS, 0, OUTPUT_CHANNELS};
    if (now.stage != LAST_STAGE || now.missing) return false;
    LOAD(route, routes, now.first_route);
    for (int row = 0; row < OUTPUT_ROWS; row++)
        for (int column = 0; column < route.buffer.columns; column++)
            for (int channel = 0; channel < OUTPUT_CHANNELS; channel++)
                outputs[place_in(&whole, route.buffer.columns, OUTPUT_IS_CHANNELS_FIRST, row, column,
                                 channel)] = *at(&route.buffer, row, column, channel);
#ifdef HEAD_SCALE
    apply_head(outputs);
#endif
    return true;
}

#endif

#include "umbel_rounds.h"
