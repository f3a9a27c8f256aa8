/* Plays recorded packets to one node, and prints what it sends, its outputs and its deepest stack. */
#include <string.h>

#include "umbel.h"

#define UNTOUCHED 0xa5

#ifdef __AVR__
#include "board_avr.h"
#else
#include "board_cortex.h"
#endif

#include "recording.h" /* ROUNDS, SENSED, readings, and the name of the file of PACKETS */

/* Each packet follows its length. The assembler includes them, since an AVR's arrays are too small. */
extern const uint8_t packets[] RECORDED;
__asm__(".pushsection " RECORDED_SECTION ", \"a\"\npackets: .incbin \"" PACKETS "\"\n.popsection");

static recorded next;

static void print_bytes(char mark, const uint8_t *bytes, uint16_t length) {
    print(mark);
    for (; length; length--, bytes++) {
        print("0123456789abcdef"[*bytes >> 4]);
        print("0123456789abcdef"[*bytes & 15]);
    }
    print('\n');
}

void umbel_radio_send(const uint8_t *packet, uint8_t length) { print_bytes('>', packet, length); }

uint8_t umbel_radio_receive(uint8_t *packet) {
    uint8_t length = recorded_byte(next);
    for (uint8_t i = 0; i < length; i++) packet[i] = recorded_byte(next + 1 + i);
    next += length ? length + 1 : 0;
    return length;
}

int main(void) {
    uint8_t *deepest = STACK_LIMIT;
    for (uint8_t *end = stack_pointer() - 2; deepest < end;) *(volatile uint8_t *)deepest++ = UNTOUCHED;
    power_on();
    next = ADDRESS(packets);
    for (uint16_t round = 1; round <= ROUNDS; round++) {
        const umbel_value *sensed = READINGS(round - 1);
#if IS_SINK
        static umbel_value outputs[UMBEL_OUTPUTS];
        if (umbel_infer(round, sensed, outputs, 0)) print_bytes('=', (void *)outputs, sizeof outputs);
#else
        while (recorded_byte(next) && recorded_byte(next + 3) == round) umbel_poll(sensed);
#endif
    }
    for (deepest = STACK_LIMIT; *deepest == UNTOUCHED;) deepest++;
    uint16_t stack = (uint16_t)(STACK_TOP - deepest);
    print_bytes('#', (void *)&stack, 2);
    power_off();
}
