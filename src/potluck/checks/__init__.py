"""Hold a device's kernels to their references on the user's own machine, and turn off those that differ.

`cases.py` lists the checks, `trials.py` runs one, and `diagnosis.py` finds what to turn off. `first_use.py`
does that unasked with a few of them, and `doctor.py` with all. `devices/verdicts.py` keeps the answer.
"""
