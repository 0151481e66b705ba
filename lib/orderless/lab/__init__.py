"""`script` runs a notebook without Jupyter. The notebooks' own support is in notebooks/lab."""
