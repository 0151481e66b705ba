"""The compact form of α-pooling, and its two routes."""
