/* Plays recorded packets to one node on an ATmega128, and prints what it sends and its stack. */
#include <avr/interrupt.h>
#include <avr/io.h>
#include <avr/pgmspace.h>
#include <avr/sleep.h>

#include "umbel.h"
#include "recording.h" /* IS_SINK, ROUNDS, SENSED, readings, and packets, each after its length */

#define UNTOUCHED 0xa5
extern uint8_t __heap_start;
static uint_farptr_t next;

static void print(char letter) {
    loop_until_bit_is_set(UCSR0A, UDRE0);
    UDR0 = letter;
}

static void print_digit(uint8_t digit) { print(digit < 10 ? '0' + digit : 'a' + digit - 10); }

static void print_bytes(char mark, const uint8_t *bytes, uint8_t length) {
    print(mark);
    for (; length; length--, bytes++) {
        print_digit(*bytes >> 4);
        print_digit(*bytes & 15);
    }
    print('\n');
}

void umbel_radio_send(const uint8_t *packet, uint8_t length) { print_bytes('>', packet, length); }

uint8_t umbel_radio_receive(uint8_t *packet) {
    uint8_t length = pgm_read_byte_far(next);
    memcpy_PF(packet, next + 1, length);
    next += length ? length + 1 : 0;
    return length;
}

int main(void) {
    static umbel_value sensed[SENSED + 1];
    uint8_t *deepest = &__heap_start;
    UCSR0B = 1 << TXEN0;
    while (deepest < (uint8_t *)SP - 2) *deepest++ = UNTOUCHED;
    next = pgm_get_far_address(packets);
    for (uint16_t round = 1; round <= ROUNDS; round++) {
        memcpy_PF(sensed, pgm_get_far_address(readings) + (round - 1) * SENSED * sizeof *sensed,
                  SENSED * sizeof *sensed);
#if IS_SINK
        static umbel_value outputs[UMBEL_OUTPUTS];
        if (umbel_infer(round, sensed, outputs, 0)) print_bytes('=', (void *)outputs, sizeof outputs);
#else
        while (pgm_read_byte_far(next) && pgm_read_byte_far(next + 3) == round) umbel_poll(sensed);
#endif
    }
    for (deepest = &__heap_start; *deepest == UNTOUCHED;) deepest++;
    uint16_t stack = RAMEND + 1 - (uint16_t)deepest;
    print_bytes('#', (void *)&stack, 2);
    cli();
    sleep_enable();
    sleep_cpu();
}
