"""Keeps one odd reply from ending a run or ruining its model."""
