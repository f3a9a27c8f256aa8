/* One node and its sink, with a radio that a script on standard input controls.
 *
 * "i ROUND X" does an inference with every input X, and prints the first output or "lost".
 * "d ROUND" does one while the node is deaf. "r" restarts the sink. */
#include <stdio.h>
#include <string.h>

#include "umbel.h"

typedef bool infer_function(uint16_t, const umbel_value *, umbel_value *, uint16_t);
infer_function infer_before_restart, infer_after_restart; /* two copies of sink.c */

static struct queue {
    uint8_t packets[256][UMBEL_PACKET_BYTES], lengths[256], first, end;
} to_node, to_sink;
static bool is_node_running, is_node_deaf;

void umbel_radio_send(const uint8_t *packet, uint8_t length) {
    struct queue *queue = is_node_running ? &to_sink : &to_node;
    if (is_node_deaf) return;
    memcpy(queue->packets[queue->end], packet, length);
    queue->lengths[queue->end++] = length;
}

uint8_t umbel_radio_receive(uint8_t *packet) {
    struct queue *queue = is_node_running ? &to_node : &to_sink;
    if (!is_node_running) {
        is_node_running = true;
        while (to_node.first != to_node.end) umbel_poll(NULL);
        is_node_running = false;
    }
    if (queue->first == queue->end) return 0;
    memcpy(packet, queue->packets[queue->first], queue->lengths[queue->first]);
    return queue->lengths[queue->first++];
}

int main(void) {
    infer_function *infer = infer_before_restart;
    umbel_value inputs[UMBEL_INPUTS] = {0}, outputs[UMBEL_OUTPUTS];
    char command;
    unsigned round;
    while (scanf(" %c", &command) == 1) {
        if (command == 'r') infer = infer_after_restart;
        if (command == 'r' || scanf("%u", &round) != 1) continue;
        is_node_deaf = command == 'd';
        if (!is_node_deaf && scanf("%f", inputs) != 1) return 1;
        for (int i = 1; i < UMBEL_INPUTS; i++) inputs[i] = inputs[0];
        if (infer((uint16_t)round, inputs, outputs, 2)) printf("%.9g\n", outputs[0]);
        else puts("lost");
    }
}
