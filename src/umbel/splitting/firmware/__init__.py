"""Exports a plan as C99 for microcontrollers."""
