"""A user's data, as people hold it. Everything else reads it through `examples.Examples`."""
