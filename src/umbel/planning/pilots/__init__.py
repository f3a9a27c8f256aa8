"""Pilots: short trial runs that forecast the rounds needed at each count of devices."""
