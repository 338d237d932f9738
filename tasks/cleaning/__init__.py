"""The cleaning of text: its language, the quality filters, decontamination and redaction.

Each module judges or rewrites plain strings. `tasks/transform/clean.py` applies them to the batches of a run.
"""
