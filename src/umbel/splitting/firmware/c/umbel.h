/* What an application needs to know. Link it with one node_N.c, or with sink.c. */
#ifndef UMBEL_H
#define UMBEL_H

#include <stdbool.h>
#include <stdint.h>

#include "umbel_plan.h"

#if UMBEL_INT8
typedef int8_t umbel_value;
#else
typedef float umbel_value;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* You supply these two. */

/* Broadcast a packet of up to UMBEL_PACKET_BYTES. It may get lost. */
void umbel_radio_send(const uint8_t *packet, uint8_t length);

/* Wait for a packet from another node, copy it to `packet`, and return its length. Drop any that is
 * longer than UMBEL_PACKET_BYTES or fails the radio's checksum.
 *
 * Return 0 once in every retry period, however busy the channel is. A node then asks for what it
 * lacks, if nothing that it needed has come since the last 0. */
uint8_t umbel_radio_receive(uint8_t *packet);

/* On a node, call this for ever. It receives once, and computes and sends what it then can.
 * `sensed` has the present value of each input that this node senses, in the order of the inputs,
 * and is read when a round begins. It may be NULL if there are none. */
void umbel_poll(const umbel_value *sensed);

/* On the sink, do one inference. `inputs` has those that no node senses, in their order.
 * Returns false, and leaves `outputs` alone, if packets are still missing after `periods` retry
 * periods.
 *
 * `round` should be one higher than last time, and may wrap around. Any other number is safe too,
 * but slower: the sink then first resets each node in turn, and waits up to `periods` for each. So
 * does the first call after the sink has started, and the call after one that failed. */
bool umbel_infer(uint16_t round, const umbel_value *inputs, umbel_value *outputs, uint16_t periods);

#ifdef __cplusplus
}
#endif

#endif
