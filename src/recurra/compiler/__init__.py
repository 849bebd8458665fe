"""From a Python cell to a program of scans: trace, simplify, differentiate, cut into stages."""
