"""The colours of every view."""

# Mostly Paul Tol's "light" scheme: apart under the common colour blindnesses, and dark labels read on all.
RANK_COLOURS = ("#77AADD", "#EE8866", "#44BB99", "#EEDD88", "#FFAABB", "#99DDFF", "#BBCC33", "#9C7BE0")

INK, MUTED, RULE, PANEL, PAPER = "#1B2230", "#5D6778", "#D3D8E0", "#F1F3F7", "#FFFFFF"
MANY_RANKS, ALERT = "#B4BEDF", "#B3261E"
# Darker than any rank's, so that the two are never confused.
OPERATION_COLOURS = ("#332288", "#B8500B", "#117733", "#AA4499", "#0077BB", "#661100", "#5D6778")
HEAT = ("#DFE5F5", "#7387CF", "#232C66")
ACCENT = "#4759C0"
# What memory holds, from the bottom of a stack, and what a rank does. Dark labels read on all.
MEMORY_COLOURS = {
    "parameters": "#7387CF",
    "optimizer": "#B4BEDF",
    "gradients": "#44BB99",
    "gathered": "#99DDFF",
    "activations": "#EE8866",
    "temporaries": "#EEDD88",
}
WORK_COLOURS = {
    "forward": "#77AADD",
    "backward": "#44BB99",
    "weights": "#BBCC33",
    "optimizer": "#9C7BE0",
    "other": "#B4BEDF",
}
COLLECTIVE_COLOURS = ("#EE8866", "#EEDD88", "#FFAABB", "#99DDFF", "#C9A27A", "#D98CD0")
BUSY, IDLE = "#7387CF", "#A9B1C0"


def rank_colour(rank: int) -> str:
    """A rank's colour. It does not depend on the mesh, so it is the same before and after a load."""
    return RANK_COLOURS[rank % len(RANK_COLOURS)]
