"""One module for each file format, and the helpers that the text formats share."""
