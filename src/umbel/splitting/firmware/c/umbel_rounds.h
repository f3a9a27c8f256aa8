/* How rounds begin and end. A node's file includes it last, after the code that supplies `begin`,
 * `handle` and `retry`, and for the sink `take_outputs`.
 *
 * A node repeats its answers to the round that it is in, so the sink must never start a round with
 * a number that some node already has. After an inference that succeeded, every node that sends
 * has that round's number, and the next number is safe. In any other case (the sink has restarted,
 * an inference failed, or the application did not count on) the sink first makes each of those
 * nodes forget its round. A node joins a round only on a packet from the sink, so a peer that has
 * not forgotten yet cannot draw it back into the old one. */

#if NODE == SINK
static uint8_t last_cleared; /* the node that has last answered a RESET */
#endif

static void begin_round(uint16_t round, const umbel_value *sensed) {
    session.round = round;
    session.has_begun = true;
    session.has_progressed = false;
    if (NODE == SINK) send_control(START, 0);
    begin(sensed);
}

/* Receive once. Returns false at the end of a retry period. */
static bool listen(const umbel_value *sensed) {
    uint8_t length = umbel_radio_receive(incoming);
    if (length == 0) {
        if (session.has_begun && !session.has_progressed) retry();
        session.has_progressed = false;
        return false;
    }
    if (length < BODY || get_word(incoming + TAG) != UMBEL_TAG) return true;
    uint16_t round = get_word(incoming + ROUND);
#if NODE == SINK
    (void)sensed;
    if (incoming[KIND] == CLEARED && round == session.round) last_cleared = incoming[SENDER];
#else
    if (incoming[KIND] == RESET && get_word(incoming + PART) == NODE) {
        session.has_begun = false;
        session.round = round;
        send_control(CLEARED, 0);
    } else if (incoming[SENDER] == SINK && incoming[KIND] != RESET) {
        bool is_later = (uint16_t)(round - session.round - 1u) < 0x7fffu;
        if (is_later || !session.has_begun) begin_round(round, sensed);
    }
#endif
    if (session.has_begun && round == session.round) handle(length);
    return true;
}

#if NODE == SINK

static const uint8_t is_sender[] IN_FLASH = UMBEL_IS_SENDER;

/* Make a node forget its round. Returns false if it has not answered after `periods`. */
static bool reset(uint8_t node, uint16_t periods) {
    last_cleared = SINK;
    do {
        send_control(RESET, node);
        while (listen(NULL))
            if (last_cleared == node) return true;
    } while (periods--);
    return false;
}

bool umbel_infer(uint16_t round, const umbel_value *inputs, umbel_value *outputs, uint16_t periods) {
    static bool has_succeeded;
    bool is_fresh = has_succeeded && round == (uint16_t)(session.round + 1u);
    has_succeeded = session.has_begun = false;
    session.round = round;
    for (uint8_t node = 0; !is_fresh && node < UMBEL_NODES; node++)
        if (FLASH_BYTE(is_sender, node) && !reset(node, periods)) return false;
    begin_round(round, inputs);
    while (!take_outputs(outputs)) {
        if (listen(NULL)) continue;
        if (periods-- == 0) return false;
        send_control(START, 0);
    }
    return has_succeeded = true;
}

#else

void umbel_poll(const umbel_value *sensed) { listen(sensed); }

#endif
