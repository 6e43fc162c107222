"""Character classes for finding words in any script. `re` counts no combining mark as part of a word."""

import unicodedata
from functools import cache
from itertools import chain, groupby

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
KANA = "\u3041-\u30ff\uff66-\uff9f"
UNSPACED = f"{HAN}{KANA}\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
"""The scripts that put no spaces between words. After the first two: Thai, Lao, Tibetan, Burmese and Khmer."""
JOINERS = "\u200c\u200d"


@cache
def marks() -> str:
    """The inside of a class of all combining marks, such as Devanagari's vowel signs, and the zero-width joiners."""
    points = chain(range(0x20000), range(0xE0100, 0xE01F0))
    runs = groupby(map(chr, points), lambda character: unicodedata.category(character)[0] == "M")
    return JOINERS + "".join(f"{run[0]}-{run[-1]}" for run in (list(run) for marked, run in runs if marked))
