"""Measuring what clients use and what the machine has, after Protea (Zhao et al., 2022)."""
