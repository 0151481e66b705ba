"""An ordinary classifier as a model that can be explained, recognised by what it computes."""
