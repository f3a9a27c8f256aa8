"""Screening keeps one faulty reply from ending a run or ruining its model."""
