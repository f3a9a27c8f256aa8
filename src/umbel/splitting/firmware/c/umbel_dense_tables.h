/* The form of a node's tables for a dense network.
 *
 * A node has a slot for each neuron that it touches, level by level from the inputs. Each level has
 * two stages on the radio: 2 x level for partial sums, and the next for finished values. */
#include "umbel_flash.h"

/* What the node does with the neuron in a slot. To make an input is to sense it. */
enum role { READS = 1, MAKES = 2, ADDS = 4, SENDS_SUM = 8, SENDS_VALUE = 16 };

/* The weights are a stream of bytes in banks. A level has a row for each slot that it MAKES, and in
 * that a cell for each slot that it READS of the level before. If it is masked, a byte comes before
 * each 8 cells, with a bit for each that has a weight. */
struct level {
    uint16_t first_slot, end_slot, bank, offset;
    uint8_t is_masked, sum_bytes;
};

/* `length` values, from `place` on in one packet, are for the slots from `slot` on. */
struct route {
    uint16_t part, slot;
    uint8_t stage, sender, place, length;
};
