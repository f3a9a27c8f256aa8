/* How a node reads the tables that stay in flash. Only an AVR needs special instructions for it. */
#include <math.h>
#include <string.h>

#include "umbel.h"

#ifndef __AVR__
#define IN_FLASH
#define FLASH_ADDRESS(table) ((const uint8_t *)(table))
#define READ_BYTE(address) (*(address))
#define READ(to, address) memcpy(&(to), address, sizeof(to))
typedef const uint8_t *flash_address;
#else
#include <avr/pgmspace.h>
#define IN_FLASH PROGMEM
#ifdef RAMPZ /* flash goes beyond 64 KiB */
#define FLASH_ADDRESS(table) __extension__ pgm_get_far_address(table)
#define READ_BYTE(address) pgm_read_byte_far(address)
#define READ(to, address) memcpy_PF(&(to), address, sizeof(to))
typedef uint_farptr_t flash_address;
#else
#define FLASH_ADDRESS(table) ((const uint8_t *)(table))
#define READ_BYTE(address) pgm_read_byte(address)
#define READ(to, address) memcpy_P(&(to), address, sizeof(to))
typedef const uint8_t *flash_address;
#endif
#endif

#define FLASH_BYTE(table, index) READ_BYTE(FLASH_ADDRESS(table) + (uint16_t)(index))
#ifdef __AVR__
#define LOAD(to, table, index) READ(to, FLASH_ADDRESS(table) + (index) * sizeof(to))
#else
#define LOAD(to, table, index) ((to) = (table)[index])
#endif

#if UMBEL_INT8
typedef int32_t umbel_sum;
#else
typedef float umbel_sum;
#endif
