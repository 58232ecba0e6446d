"""Puts models, data and attacks together: from a spec, through a run, to rows."""
