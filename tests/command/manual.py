"""Takes examples out of the manual."""

import re

from harness import ROOT


def block(page, words):
    blocks = re.findall(r"```\w*\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (found,) = [one for one in blocks if words in one]
    return found
