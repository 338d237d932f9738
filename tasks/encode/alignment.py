"""Where each token comes from: its characters in the text, and its word. Offsets and loss masks rest on this."""

from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Ints, Tokens

# The columns of an alignment, which has a row for each token. All three count from the start of the token's own text.
START, END, WORD = range(3)
UNSURE = -1  # as a START, where the compiled engine has to leave a text to the reference

# The names of the values that come with a text's ids, beside `labels`. Reported offsets may leave out spaces.
STARTS, ENDS, REPORTED_STARTS, REPORTED_ENDS = "starts", "ends", "reported_starts", "reported_ends"
WORDS, IS_ADDED = "words", "is_added"

NO_ALIGNMENT: Ints = np.empty((0, 3), np.int32)


class AlignedTokens(NamedTuple):
    """The ids of some texts, with their alignment if that was asked for."""

    tokens: Tokens
    alignment: Ints = NO_ALIGNMENT
