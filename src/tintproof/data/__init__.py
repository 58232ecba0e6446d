"""From files on disk to batches: list, match to classes, decode."""
