"""One launch in progress: its memory, blocks and warps, and what it reports."""
