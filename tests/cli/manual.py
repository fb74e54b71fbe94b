"""Takes examples out of the manual."""

import re

from harness import ROOT


def blocks(page, language=r"\w*"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def block(page, words):
    (found,) = [one for one in blocks(page) if words in one]
    return found
