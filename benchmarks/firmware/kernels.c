/* Runs the layers of a plan for one node without its radio, so that they can be timed alone. */
#include "node_0.c"

void umbel_radio_send(const uint8_t *packet, uint8_t length) {}
uint8_t umbel_radio_receive(uint8_t *packet) { return 0; }

/* The node's first route receives the inputs, and its second sends the scores. */
void infer(const umbel_value *inputs, umbel_value *scores) {
    memcpy(arena + routes[0].buffer.offset, inputs, UMBEL_INPUTS * sizeof *inputs);
    now.next_task = 0;
    for (now.stage = 1; now.stage <= LAST_STAGE; now.stage++) do_tasks(NULL);
    memcpy(scores, arena + routes[1].buffer.offset, UMBEL_OUTPUTS * sizeof *scores);
}
