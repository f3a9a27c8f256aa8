/* Between the model's numbers and the nodes' values. The nodes themselves need none of this. */
#ifndef UMBEL_CONVERT_H
#define UMBEL_CONVERT_H

#include <math.h>
#include <stddef.h>

#include "umbel.h"
#include "umbel_model.h"

#if !defined __AVR__
#define UMBEL_IN_FLASH
#define UMBEL_ENTRY(table, index) (table)[index]
#else
#include <avr/pgmspace.h>
#define UMBEL_IN_FLASH PROGMEM
#ifdef RAMPZ /* flash goes beyond 64 KiB */
#define UMBEL_ENTRY(table, index) \
    (__extension__ pgm_read_float_far(pgm_get_far_address(table) + (index) * sizeof(float)))
#else
#define UMBEL_ENTRY(table, index) pgm_read_float(&(table)[index])
#endif
#endif

/* The value for a reading of input number `input`. For a dense network that Umbel has quantised,
 * its tables take 8 bytes of flash for each input, beyond what the plan counts. */
static inline umbel_value umbel_encode(uint16_t input, float reading) {
#if defined UMBEL_INPUT_SCALE
    float steps = roundf(reading / UMBEL_INPUT_SCALE) + UMBEL_INPUT_ZERO_POINT;
    (void)input;
    return (int8_t)(steps > 127 ? 127 : steps > -128 ? steps : -128);
#elif UMBEL_INT8
    static const float offsets[] UMBEL_IN_FLASH = UMBEL_INPUT_OFFSETS;
    static const float scales[] UMBEL_IN_FLASH = UMBEL_INPUT_SCALES;
    float steps = (reading - UMBEL_ENTRY(offsets, input)) / UMBEL_ENTRY(scales, input);
    return (int8_t)floorf((steps > 127 ? 127 : steps > -128 ? steps : -128) + 0.5f);
#else
    (void)input;
    return reading;
#endif
}

/* The model's outputs, with its softmax if it has one, for the values from umbel_infer. */
static inline void umbel_decode(const umbel_value *values, float *outputs) {
    for (size_t i = 0; i < UMBEL_OUTPUTS; i++)
        outputs[i] = UMBEL_OUTPUT_OFFSET + UMBEL_OUTPUT_SCALE * values[i];
#if UMBEL_HEAD
    float most = outputs[0], total = 0;
    for (size_t i = 0; i < UMBEL_OUTPUTS; i++) most = outputs[i] > most ? outputs[i] : most;
    for (size_t i = 0; i < UMBEL_OUTPUTS; i++) total += expf(outputs[i] - most);
    for (size_t i = 0; i < UMBEL_OUTPUTS; i++) {
        float logarithm = outputs[i] - most - logf(total);
        outputs[i] = UMBEL_HEAD == 1 ? expf(logarithm) : logarithm;
    }
#endif
}

#endif
