# make              builds ./host, in which all the nodes run together
# make avr          compiles each node for the AVR that MCU names, and shows its size
# make cortex-m0    the same for a Cortex-M0
# make cortex-m4    the same for a Cortex-M4; add any flags for its FPU to ARM_FLAGS

CFLAGS ?= -O2
MCU ?= atmega128
ARM_FLAGS ?= -Os
STRICT := -std=c99 -Wall -Wextra -pedantic
NODES := $(basename $(wildcard node_*.c)) sink
HEADERS := $(wildcard *.h)

host: host.c $(NODES:=.o) $(HEADERS)
	$(CC) $(STRICT) $(CFLAGS) -o $@ host.c $(NODES:=.o) -lm

%.o: %.c $(HEADERS)
	$(CC) $(STRICT) $(CFLAGS) -Dumbel_poll=$*_poll -c -o $@ $<

.PHONY: avr cortex-m0 cortex-m4
avr: $(NODES:=.avr.o)
	avr-size $^

cortex-m0: $(NODES:=.cortex-m0.o)
	arm-none-eabi-size $^

cortex-m4: $(NODES:=.cortex-m4.o)
	arm-none-eabi-size $^

%.avr.o: %.c $(HEADERS)
	avr-gcc $(STRICT) -mmcu=$(MCU) -Os -c -o $@ $<

%.cortex-m0.o: %.c $(HEADERS)
	arm-none-eabi-gcc $(STRICT) -mcpu=cortex-m0 -mthumb $(ARM_FLAGS) -c -o $@ $<

%.cortex-m4.o: %.c $(HEADERS)
	arm-none-eabi-gcc $(STRICT) -mcpu=cortex-m4 -mthumb $(ARM_FLAGS) -c -o $@ $<
