"""Conversations: from a record's messages to the text that a model sees, and the parts of it that are trained.

conversation     the one typed form of a conversation, and of its rendering
serialized       lists and objects that are stored as text
messages, tools  every published way to write a conversation, read into the typed form
unknown_fields   whether an unknown column or field looks as if it bears on training
template         rendering a chat template, in Jinja's sandbox
control_tokens   keeping a user's text from spelling the tokens that open and close turns
marks            a second rendering, with marks that show where each message's text has gone, and what is left out
frame            how the template opens and closes an assistant's turn, learnt by probing it
trained_spans    the trained spans of a conversation, from those marks and those delimiters
render_process   the subprocess that renders, with limits on its memory and time
"""
