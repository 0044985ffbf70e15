"""The devices of this machine, and the ways in which a user names them and divides work among them.

Start at `listing.py`. `eager` says which devices torch drives itself, `shares` and `sizes` read ratios and
amounts of memory, and `vulkan/` finds Vulkan's devices.
"""
