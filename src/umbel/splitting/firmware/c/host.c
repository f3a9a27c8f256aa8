/* All the nodes in one program, to try the firmware before flashing it.
 *
 *   ./host [LOSS] [trace] < inputs
 *
 * Reads each example's inputs from a line, and prints its outputs, or "lost". Each node misses
 * the share LOSS of the packets. "trace" prints each packet on standard error, in hexadecimal.
 * If the model's file takes int8 or uint8, the lines hold those values. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "umbel_convert.h"

enum { SINK = UMBEL_NODES, AIR = 1 << 18, PERIODS = 20000 };

/* The Makefile gives each node's umbel_poll a name of its own. */
#define DECLARE(node) void node_##node##_poll(const umbel_value *sensed);
#define NAME(node) node_##node##_poll,
UMBEL_EACH_NODE(DECLARE)
static void (*const polls[])(const umbel_value *) = {UMBEL_EACH_NODE(NAME)};

static struct {
    uint8_t bytes[UMBEL_PACKET_BYTES], length;
    int sender;
} air[AIR];
static unsigned long sent, seen[SINK + 1];
static umbel_value sensed[SINK + 1][UMBEL_INPUTS];
static int running = SINK;
static double loss;
static bool is_traced, is_period_over;

void umbel_radio_send(const uint8_t *packet, uint8_t length) {
    memcpy(air[sent % AIR].bytes, packet, length);
    air[sent % AIR].length = length;
    air[sent++ % AIR].sender = running;
    if (!is_traced) return;
    for (int i = 0; i < length; i++) fprintf(stderr, "%02x", packet[i]);
    fputc('\n', stderr);
}

/* Skips what the node does not hear. */
static bool has_packet(int node) {
    unsigned long *next = &seen[node];
    while (*next < sent && (air[*next % AIR].sender == node || rand() < loss * RAND_MAX)) ++*next;
    return *next < sent;
}

static void poll_node(int node) {
    running = node;
    polls[node](sensed[node]);
    running = SINK;
}

static void run_nodes_until_quiet(void) {
    unsigned long before;
    do {
        before = sent;
        for (int node = 0; node < SINK; node++)
            while (has_packet(node)) poll_node(node);
    } while (sent != before);
}

uint8_t umbel_radio_receive(uint8_t *packet) {
    if (running == SINK) {
        run_nodes_until_quiet();
        if (!has_packet(SINK)) {
            is_period_over = true;
            for (int node = 0; node < SINK; node++) poll_node(node);
            is_period_over = false;
            return 0;
        }
    }
    if (is_period_over) return 0;
    unsigned long next = seen[running]++ % AIR;
    memcpy(packet, air[next].bytes, air[next].length);
    return air[next].length;
}

/* The next character that separates no numbers. It stays to be read. */
static int peek(void) {
    int next;
    do next = getchar();
    while (next == ' ' || next == '\t' || next == ',' || next == ';' || next == '\r');
    return ungetc(next, stdin);
}

#ifdef UMBEL_OWN_OFFSET
static bool parse_value(int input, umbel_value *value) {
    float reading;
    (void)input;
    if (scanf("%f", &reading) != 1 || reading != floorf(reading)) return false;
    reading -= UMBEL_OWN_OFFSET;
    if (reading < -128 || reading > 127) return false;
    *value = (umbel_value)reading;
    return true;
}
#define VALID_VALUES (UMBEL_OWN_OFFSET ? "uint8 values" : "int8 values")
#else
static bool parse_value(int input, umbel_value *value) {
    float reading;
    if (scanf("%f", &reading) != 1) return false;
    *value = umbel_encode((uint16_t)input, reading);
    return true;
}
#define VALID_VALUES "numbers"
#endif

/* Reads the next line that is not blank. Ends the program if that is no example. */
static bool read_example(void) {
    static const uint8_t sensor_of[] = UMBEL_SENSOR_OF_INPUT;
    static long line = 1;
    int counts[SINK + 1] = {0}, input = 0;
    for (; peek() == '\n'; line++) getchar();
    if (peek() == EOF) return false;
    for (; input < UMBEL_INPUTS && peek() != '\n'; input++)
        if (!parse_value(input, &sensed[sensor_of[input]][counts[sensor_of[input]]++])) break;
    if (input == UMBEL_INPUTS && (peek() == '\n' || peek() == EOF)) return true;
    fprintf(stderr, "line %ld must have just the %d inputs, as %s\n", line, UMBEL_INPUTS, VALID_VALUES);
    exit(2);
}

int main(int count, char **arguments) {
    static umbel_value values[UMBEL_OUTPUTS];
    static float outputs[UMBEL_OUTPUTS];
    int status = 0;
    loss = count > 1 ? atof(arguments[1]) / (strchr(arguments[1], '%') ? 100 : 1) : 0;
    is_traced = count > 1 && strcmp(arguments[count - 1], "trace") == 0;
    for (uint16_t round = 1; read_example(); round++) {
        if (!umbel_infer(round, sensed[SINK], values, PERIODS)) {
            puts("lost");
            status = 1;
            continue;
        }
        umbel_decode(values, outputs);
#if defined UMBEL_OWN_OFFSET && !UMBEL_HEAD
        for (int i = 0; i < UMBEL_OUTPUTS; i++) outputs[i] = (float)(values[i] + UMBEL_OWN_OFFSET);
#endif
        for (int i = 0; i < UMBEL_OUTPUTS; i++)
            printf("%.9g%c", (double)outputs[i], i + 1 < UMBEL_OUTPUTS ? ' ' : '\n');
    }
    return status;
}
