/* bus INPUTS SINK.elf NODE.elf...
 *
 * Runs Arduino Megas in simavr, with their Serial1 on one line. It types INPUTS on the sink's Serial,
 * and prints the line that comes back. Bytes that are sent together get mixed, as in a collision. */
#include <stdio.h>
#include <stdlib.h>

#include <avr_uart.h>
#include <sim_avr.h>
#include <sim_elf.h>

enum { HERTZ = 16000000, SLICE = 1000, MAX_SECONDS = 20, CYCLES_PER_KEY = HERTZ / 400 };

static avr_t *boards[8];
static int count;

static avr_irq_t *uart(avr_t *board, char number, int pin) {
    uint32_t flags = 0; /* neither print nor sleep */
    avr_ioctl(board, AVR_IOCTL_UART_SET_FLAGS(number), &flags);
    return avr_io_getirq(board, AVR_IOCTL_UART_GETIRQ(number), pin);
}

static void on_line(avr_irq_t *irq, uint32_t byte, void *sender) {
    for (int i = 0; i < count; i++)
        if (boards[i] != sender) avr_raise_irq(uart(boards[i], '1', UART_IRQ_INPUT), byte);
}

static void on_console(avr_irq_t *irq, uint32_t byte, void *unused) {
    fputc((int)byte, stderr);
    if (byte == '\n') exit(0);
}

int main(int arguments, char **words) {
    for (count = 0; count < arguments - 2; count++) {
        elf_firmware_t firmware = {.frequency = HERTZ};
        avr_t *board = boards[count] = avr_make_mcu_by_name("atmega2560");
        if (elf_read_firmware(words[count + 2], &firmware) || avr_init(board)) return 2;
        avr_load_firmware(board, &firmware);
        avr_irq_register_notify(uart(board, '1', UART_IRQ_OUTPUT), on_line, board);
    }
    avr_irq_register_notify(uart(boards[0], '0', UART_IRQ_OUTPUT), on_console, NULL);
    for (uint64_t now = SLICE; now < (uint64_t)HERTZ * MAX_SECONDS; now += SLICE) {
        if (now % CYCLES_PER_KEY == 0 && *words[1])
            avr_raise_irq(uart(boards[0], '0', UART_IRQ_INPUT), *words[1]++);
        for (int i = 0; i < count; i++)
            while (boards[i]->cycle < now)
                if (avr_run(boards[i]) == cpu_Crashed) return 3;
    }
    return 1;
}
