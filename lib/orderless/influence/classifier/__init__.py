"""An ordinary classifier as a model that can be explained, recognised by what it computes.

`tape` records a forward pass. `last_layer` finds the descriptor in it, and `places` the feature
maps. `head` repeats the steps between the two with their `gates` held, so that autograd can split
the descriptor by location.
"""
