# make        builds ./host, in which all the nodes run together
# make avr    compiles each node for the MCU, and shows its size

CFLAGS ?= -O2
MCU ?= atmega128
STRICT := -std=c99 -Wall -Wextra -pedantic
NODES := $(basename $(wildcard node_*.c)) sink
HEADERS := $(wildcard *.h)

host: host.c $(NODES:=.o) $(HEADERS)
	$(CC) $(STRICT) $(CFLAGS) -o $@ host.c $(NODES:=.o) -lm

%.o: %.c $(HEADERS)
	$(CC) $(STRICT) $(CFLAGS) -Dumbel_poll=$*_poll -c -o $@ $<

.PHONY: avr
avr: $(NODES:=.avr.o)
	avr-size $^

%.avr.o: %.c $(HEADERS)
	avr-gcc $(STRICT) -mmcu=$(MCU) -Os -c -o $@ $<
