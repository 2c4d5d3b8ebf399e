"""How much a checkpoint may ask of a reader. A save refuses whatever a load would refuse."""

import numpy as np

MAX_MANIFEST_BYTES = 500_000_000
MAX_HEADER_BYTES = 100_000_000  # The safetensors package has the same limit.
MAX_NESTING = 64
MAX_DIMS = 32
MAX_RANKS = 1 << 20
MAX_CHUNKS = 1 << 23
"""Of one tensor."""
RESERVED_NAME = "__metadata__"
"""No tensor in a safetensors file can have it."""

# One level of a state takes up to four levels of JSON.
MAX_JSON_DEPTH = 4 * MAX_NESTING + 16

_OTHER_BYTES = bytes(set(range(256)) - set(b'[]{}"'))
_SLICE = 1 << 20


def is_too_deep(text: bytes) -> bool:
    """Whether JSON text nests beyond the limit. Parsers recurse, so this is asked before they start."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _OTHER_BYTES), np.uint8)
    depth = quotes = 0
    for start in range(0, len(marks), _SLICE):
        part = marks[start : start + _SLICE]
        seen = np.cumsum(part == ord('"')) + quotes
        brackets = part[(seen % 2 == 0) & (part != ord('"'))]
        depths = np.cumsum(np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1)) + depth
        if depths.max(initial=0) > MAX_JSON_DEPTH:
            return True
        depth, quotes = int(depths[-1]) if len(depths) else depth, int(seen[-1])
    return False
