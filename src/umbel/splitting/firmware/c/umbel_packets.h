/* How every node reads and writes packets.
 *
 * A packet has the plan's tag (2 bytes), the round (2), the sender (1), its kind (1) and its part
 * (2), and then values. All are little-endian. The kind is a stage, one of the control packets
 * below, or ASK plus a stage. An ASK lists the sender (1) and the part (2) of missing packets. */

enum { TAG = 0, ROUND = 2, SENDER = 4, KIND = 5, PART = 6, BODY = 8, ASK_BYTES = 3 };
enum { PROGRESS = 0x78, PROBE, RESET, CLEARED, START, ASK = 0x80 };
#define SINK UMBEL_NODES
#define EVERY_PART 0xffffu

static uint8_t incoming[UMBEL_PACKET_BYTES], outgoing[UMBEL_PACKET_BYTES];

static struct {
    uint16_t round;
    bool has_begun, has_progressed;
} session;

static struct {
    uint16_t part, wanted_part;
    uint8_t length;
} writer;

static uint16_t get_word(const uint8_t *from) { return (uint16_t)(from[0] | (unsigned)from[1] << 8); }

static void put_word(uint8_t *to, uint16_t word) {
    to[0] = (uint8_t)word;
    to[1] = (uint8_t)(word >> 8);
}

/* Start a series of packets. Unless `wanted_part` is EVERY_PART, only that one is transmitted. */
static void open_packets(uint8_t kind, uint16_t wanted_part) {
    put_word(outgoing + TAG, UMBEL_TAG);
    put_word(outgoing + ROUND, session.round);
    outgoing[SENDER] = NODE;
    outgoing[KIND] = kind;
    writer.part = 0;
    writer.wanted_part = wanted_part;
    writer.length = BODY;
}

static void send_packet(void) {
    put_word(outgoing + PART, writer.part);
    if (writer.wanted_part == EVERY_PART || writer.wanted_part == writer.part)
        umbel_radio_send(outgoing, writer.length);
    writer.part++;
    writer.length = BODY;
}

static void put_bits(uint32_t bits, uint8_t width) {
    if (writer.length + width > UMBEL_PACKET_BYTES) send_packet();
    for (; width; width--, bits >>= 8) outgoing[writer.length++] = (uint8_t)bits;
}

static void close_packets(void) {
    if (writer.length > BODY) send_packet();
}

/* Send a packet that is only a header. */
static void send_control(uint8_t kind, uint16_t part) {
    open_packets(kind, EVERY_PART);
    writer.part = part;
    send_packet();
}
