"""Showing a run: its progress, its memory, the dashboard, the metrics and the report."""
