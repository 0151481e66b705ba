"""Find pictures that copy one another, by their pixels alone.

`search` takes likely pairs from `shortlist`, and has `compare` confirm them, once `align`ed.
"""
