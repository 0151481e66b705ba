"""The fast path behind `rank.functional`: a torch operator, and a back end for each device."""
