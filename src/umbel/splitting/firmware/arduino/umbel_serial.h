/* A radio for Umbel on a serial line that all nodes share, such as an RS-485 bus with automatic
 * direction, or transparent radio modems. Packets are framed as in SLIP, and end with a CRC-16. */
#ifndef UMBEL_SERIAL_H
#define UMBEL_SERIAL_H

#include <Arduino.h>

#include "umbel.h"

class UmbelSerial {
  public:
    UmbelSerial(Stream &line, unsigned long baud, unsigned long period_ms)
        : line(line), byte_us(10000000ul / baud + 1), period_ms(period_ms) {}

    /* For umbel_radio_send. */
    void send(const uint8_t *packet, uint8_t length) {
        uint16_t check = crc(packet, length);
        wait_for_silence();
        line.write((uint8_t)END);
        for (uint8_t i = 0; i < length; i++) write_escaped(packet[i]);
        write_escaped((uint8_t)(check >> 8));
        write_escaped((uint8_t)check);
        line.write((uint8_t)END);
        line.flush();
    }

    /* For umbel_radio_receive. Periods vary, so that nodes which have collided do not do so again. */
    uint8_t receive(uint8_t *packet) {
        while ((long)(millis() - period_end) < 0) {
            int next = line.read();
            uint8_t length = next < 0 ? 0 : take((uint8_t)next);
            if (length) {
                memcpy(packet, frame, length);
                return length;
            }
            yield();
        }
        period_end = millis() + period_ms / 2 + random(period_ms);
        return 0;
    }

  private:
    enum { END = 0xc0, ESCAPE = 0xdb, ESCAPED_END = 0xdc, ESCAPED_ESCAPE = 0xdd };

    Stream &line;
    const unsigned long byte_us, period_ms;
    unsigned long period_end = 0;
    uint8_t frame[UMBEL_PACKET_BYTES + 2];
    size_t count = 0;
    bool is_escaped = false;

    static uint16_t crc(const uint8_t *bytes, size_t length) {
        uint16_t sum = 0xffff;
        while (length--) {
            sum ^= (uint16_t)((unsigned)*bytes++ << 8);
            for (uint8_t bit = 0; bit < 8; bit++) sum = (uint16_t)(sum << 1 ^ (sum & 0x8000 ? 0x1021 : 0));
        }
        return sum;
    }

    /* Wait until nothing has arrived for a random number of bytes' time. */
    void wait_for_silence() {
        int arrived;
        do {
            arrived = line.available();
            unsigned long start = micros(), wait_us = byte_us * random(2, 6 + 4 * UMBEL_NODES);
            while (micros() - start < wait_us) yield();
        } while (line.available() != arrived);
    }

    void write_escaped(uint8_t value) {
        if (value == END || value == ESCAPE) line.write((uint8_t)ESCAPE);
        line.write((uint8_t)(value == END ? +ESCAPED_END : value == ESCAPE ? +ESCAPED_ESCAPE : value));
    }

    /* Add a byte to the frame. Returns the length of the packet that it completes, or 0. */
    uint8_t take(uint8_t value) {
        bool was_escaped = is_escaped;
        is_escaped = value == ESCAPE;
        if (value == END) {
            size_t length = count;
            count = 0;
            return length > 2 && length <= sizeof frame && !crc(frame, length) ? (uint8_t)(length - 2) : 0;
        }
        if (is_escaped || count > sizeof frame) return 0;
        if (count < sizeof frame) frame[count] = !was_escaped ? value : value == ESCAPED_END ? +END : +ESCAPE;
        count++;
        return 0;
    }
};

#endif
