"""The docstring entries that every scaler has. A line with only a placeholder stands for them."""

import re
import textwrap

_ENTRIES = {
    "shared_parameters": """\
copy : bool, default=True
    False scales a writable float array in place.
device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
    Where to work. "auto" keeps CUDA data on its GPU, and moves host data only where it pays.
channel_axis : int, optional
    The axis that holds the features. Required above 2-D.
columns : list of str, optional
    The frame columns to scale. The others pass through, and the result is a frame.""",
    "shared_attributes": """\
backend_ : {"cpu", "cuda"}
    What ran the fit.""",
}
_PLACEHOLDER = re.compile(rf"^( *)\{{({'|'.join(_ENTRIES)})\}}$", re.MULTILINE)


def with_shared_entries(docstring: str) -> str:
    return _PLACEHOLDER.sub(lambda line: textwrap.indent(_ENTRIES[line[2]], line[1]), docstring)
