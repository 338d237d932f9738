"""Sorting rows that do not fit in memory."""
