/* What replay.c needs of an ATmega128 in simavr. */
#include <avr/interrupt.h>
#include <avr/io.h>
#include <avr/pgmspace.h>
#include <avr/sleep.h>

extern uint8_t __heap_start;
typedef uint_farptr_t recorded;

#define STACK_LIMIT (&__heap_start)
#define STACK_TOP ((uint8_t *)RAMEND + 1)
#define stack_pointer() ((uint8_t *)SP)
#define RECORDED PROGMEM
#define RECORDED_SECTION ".progmem.packets"
#define ADDRESS(table) pgm_get_far_address(table)
#define recorded_byte(address) pgm_read_byte_far(address)
#define READINGS(row)                                                              \
    ({                                                                             \
        static umbel_value copy[SENSED + 1];                                       \
        const size_t size = SENSED * sizeof *copy;                                 \
        (const umbel_value *)memcpy_PF(copy, ADDRESS(readings) + (row) * size, size); \
    })

static void power_on(void) { UCSR0B = 1 << TXEN0; }

static void print(char letter) {
    loop_until_bit_is_set(UCSR0A, UDRE0);
    UDR0 = letter;
}

static void power_off(void) {
    cli();
    sleep_enable();
    sleep_cpu();
}
