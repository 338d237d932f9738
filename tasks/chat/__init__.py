"""Conversations: from a record's messages to the text that a model sees, and the parts of it that are trained.

messages   the usual ways to write a conversation, in one form
source     which chat template a run uses
template   rendering it, in Jinja's sandbox
marks      a second rendering, with marks that show where each message's text has gone
frame      how the template opens and closes an assistant's turn, learnt by probing it
spans      the trained spans of a conversation, from those marks and that frame

`render_process` runs all that in a subprocess, with limits on its memory and time.
"""
