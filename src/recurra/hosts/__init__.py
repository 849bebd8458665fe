"""Frameworks whose arrays a call may be given. Each is imported when its first array is seen."""
