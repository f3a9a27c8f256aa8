"""Matches a name that a user typed against the names that exist."""

import difflib
import unicodedata
from collections.abc import Sequence

from umbel.units import format_some

# Beyond these, difflib would take seconds to find the closest name.
_MAX_WORD_LENGTH = 200
_MAX_CANDIDATES = 100_000


def fold_case(name: str) -> str:
    """Normalise a name so that neither its case nor the encoding of its accents matters."""
    return unicodedata.normalize("NFC", name).casefold()


def suggest(word: str, known: Sequence[str], lead: str) -> str:
    """The end of an error message about an unknown word.

    That is `did you mean "x"?` if a known word is close, or else `lead` and a list of them.
    """
    is_quick = len(word) <= _MAX_WORD_LENGTH and len(known) <= _MAX_CANDIDATES
    close = difflib.get_close_matches(word, known, n=1) if is_quick else []
    return f'did you mean "{close[0]}"?' if close else f"{lead} {format_some(known, 20) or 'none'}"
