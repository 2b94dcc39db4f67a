"""The colours that every command shares. Each is legible on dark and on light terminals."""

ACCENT = "#2b9fd9"  # commands to paste, the figure that matters, the training curve
SECOND = "#e08a2e"  # whatever is compared with the accent: the validation curve, a baseline
GOOD = "#3aa864"
WARNING = "#d08a00"
ERROR = "#e0524d"
MUTED = "#8a8f98"  # captions, units and axes
HEADING = "bold"
