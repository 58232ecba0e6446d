"""The record of an audit, its statistics and its views. Nothing here needs torch."""
