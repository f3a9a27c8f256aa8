/* The code of a node of a dense network. The node's file includes it after its own tables. */
#include "umbel_packets.h"

enum { STAGES = 2 * UMBEL_LEVELS };

static umbel_value values[SLOTS + 1];
static umbel_sum sums[SLOTS - INPUT_SLOTS + 1];
static uint8_t heard[ROUTES / 8 + 1];

static struct {
    uint16_t next_route;
    uint8_t stage;
    bool has_spoken;
} now;

static struct {
    uint16_t bank, offset;
    uint8_t mask, cells_left;
} reader;

/* Numbers as bytes */

static umbel_sum get_number(const uint8_t *from, uint8_t width) {
    uint32_t bits = from[width - 1] & 0x80 ? UINT32_MAX : 0;
    umbel_sum number;
    while (width--) bits = bits << 8 | from[width];
    memcpy(&number, &bits, sizeof number);
    return number;
}

static uint8_t width_of(uint8_t stage) {
    struct level level;
    LOAD(level, levels, stage / 2u);
    return stage % 2 ? (uint8_t)sizeof(umbel_value) : level.sum_bytes;
}

static void put_number(umbel_sum number, uint8_t width) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    put_bits(bits, width);
}

/* Computing */

static uint8_t next_byte(void) {
    uint8_t byte = weight_byte(reader.bank, reader.offset);
    if (++reader.offset == BANK_BYTES) {
        reader.bank++;
        reader.offset = 0;
    }
    return byte;
}

static bool has_weight(void) {
    if (reader.cells_left) {
        reader.mask >>= 1;
    } else {
        reader.mask = next_byte();
        reader.cells_left = 8;
    }
    reader.cells_left--;
    return reader.mask & 1;
}

static umbel_sum next_row(uint16_t slot, uint16_t end_slot, bool is_masked) {
    umbel_sum sum = 0;
    for (; slot != end_slot; slot++) {
        if (!(FLASH_BYTE(roles, slot) & READS) || (is_masked && !has_weight())) continue;
#if UMBEL_INT8
        sum += (int16_t)((int8_t)next_byte() * values[slot]);
#else
        uint8_t bytes[4];
        for (uint8_t i = 0; i < 4; i++) bytes[i] = next_byte();
        sum += get_number(bytes, 4) * values[slot];
#endif
    }
    return sum;
}

static umbel_value rescale(uint16_t index) {
#if UMBEL_INT8
    umbel_sum sum = sums[index];
    uint16_t multiplier;
    LOAD(multiplier, multipliers, index);
    uint64_t product = (uint64_t)(uint32_t)(sum < 0 ? -sum : sum) * multiplier;
    uint64_t halves = product >> (FLASH_BYTE(shifts, index) - 1);
    int16_t size = (int16_t)(halves > 255 ? 128 : ((uint16_t)halves + 1) / 2);
    return (int8_t)(sum < 0 ? -size : size > 127 ? 127 : size);
#else
    return sums[index];
#endif
}

/* Do this node's part of a stage. To send one part again it computes again, which saves RAM. */
static void speak(uint8_t stage, uint16_t part) {
    struct level level, below;
    uint8_t width = width_of(stage);
    if (stage == 0) return; /* inputs have no partial sums */
    LOAD(level, levels, stage / 2u);
    LOAD(below, levels, (stage - 1u) / 2);
    reader.bank = level.bank;
    reader.offset = level.offset;
    reader.cells_left = 0;
    open_packets(stage, part);
    for (uint16_t slot = level.first_slot; slot != level.end_slot; slot++) {
        uint8_t role = FLASH_BYTE(roles, slot);
        if (stage % 2) {
            if (role & SENDS_VALUE) put_number(values[slot], width);
        } else if (role & MAKES) {
            umbel_sum sum = next_row(below.first_slot, below.end_slot, level.is_masked);
            if (role & SENDS_SUM) put_number(sum, width);
            if (part == EVERY_PART) sums[slot - INPUT_SLOTS] += sum;
        }
    }
    close_packets();
}

static void finish(uint8_t number) {
    struct level level;
    LOAD(level, levels, number);
    for (uint16_t slot = level.first_slot; slot != level.end_slot; slot++)
        if (FLASH_BYTE(roles, slot) & ADDS)
            values[slot] = activate(number, rescale((uint16_t)(slot - INPUT_SLOTS)));
}

/* Receiving */

/* Signed, so that no compiler warns of the comparison where there are no routes. */
static bool is_route(int32_t index) { return index < ROUTES; }

static bool is_heard(uint16_t route) { return heard[route / 8] >> route % 8 & 1; }

static bool is_waiting(void) {
    struct route route;
    while (is_route(now.next_route) && is_heard(now.next_route)) now.next_route++;
    if (!is_route(now.next_route)) return false;
    LOAD(route, routes, now.next_route);
    return route.stage == now.stage;
}

static void advance(void) {
    for (; now.stage < STAGES; now.stage++, now.has_spoken = false) {
        if (!now.has_spoken) speak(now.stage, EVERY_PART);
        now.has_spoken = true;
        if (is_waiting()) return;
        if (now.stage && now.stage % 2 == 0) finish(now.stage / 2);
    }
}

static void begin(const umbel_value *sensed) {
    memset(&now, 0, sizeof now);
    memset(heard, 0, sizeof heard);
    for (uint16_t slot = 0; slot != INPUT_SLOTS; slot++)
        if (FLASH_BYTE(roles, slot) & MAKES) values[slot] = *sensed++;
    for (uint16_t index = 0; index != SLOTS - INPUT_SLOTS; index++) LOAD(sums[index], biases, index);
    advance();
}

static void take_values(uint8_t length) {
    uint8_t stage = incoming[KIND], width = width_of(stage);
    for (uint16_t index = now.next_route; is_route(index); index++) {
        struct route route;
        LOAD(route, routes, index);
        if (route.stage > stage) break;
        if (route.stage != stage || route.sender != incoming[SENDER] ||
            route.part != get_word(incoming + PART) || is_heard(index) ||
            BODY + (route.place + route.length) * width > length)
            continue;
        heard[index / 8] |= (uint8_t)(1 << index % 8);
        session.has_progressed = true;
        for (; route.length; route.length--, route.place++, route.slot++) {
            umbel_sum number = get_number(incoming + BODY + route.place * width, width);
            if (stage % 2) values[route.slot] = (umbel_value)number;
            else if (route.slot + 1 > INPUT_SLOTS) sums[route.slot - INPUT_SLOTS] += number;
        }
    }
}

static void send_again(uint8_t length) {
    uint8_t stage = (uint8_t)(incoming[KIND] - ASK);
    if (stage >= now.stage + now.has_spoken) return;
    for (uint8_t at = BODY; at + ASK_BYTES <= length; at += ASK_BYTES) {
        uint16_t part = get_word(incoming + at + 1);
        if (incoming[at] == NODE && part != EVERY_PART) speak(stage, part);
    }
}

/* Ask for the packets that are missing. */
static void retry(void) {
    uint32_t last = UINT32_MAX;
    open_packets((uint8_t)(ASK + now.stage), EVERY_PART);
    for (uint16_t index = now.next_route; is_route(index); index++) {
        struct route route;
        LOAD(route, routes, index);
        if (route.stage != now.stage) break;
        uint32_t packet = (uint32_t)route.part << 8 | route.sender;
        if (!is_heard(index) && packet != last) put_bits(last = packet, ASK_BYTES);
    }
    close_packets();
}

static void handle(uint8_t length) {
    if (incoming[KIND] < STAGES) take_values(length);
    if (incoming[KIND] >= ASK) send_again(length);
    advance();
}

#if NODE == SINK
static bool take_outputs(umbel_value *outputs) {
    if (now.stage < STAGES) return false;
    memcpy(outputs, values + (SLOTS - UMBEL_OUTPUTS), UMBEL_OUTPUTS * sizeof *outputs);
    return true;
}
#endif

#include "umbel_rounds.h"
