/* The least application that a node links with, to measure the node alone. */
#include <stddef.h>

#include "umbel.h"

void umbel_radio_send(const uint8_t *packet, uint8_t length) {}
uint8_t umbel_radio_receive(uint8_t *packet) { return 0; }

int main(void) {
#if IS_SINK
    return umbel_infer(1, NULL, NULL, 0);
#else
    for (;;) umbel_poll(NULL);
#endif
}
