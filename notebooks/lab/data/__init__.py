"""The experiments' data sets."""
