"""What a program is told from outside: which edit to make, and how long to run."""

import os


def edit(name):
    """Whether `REAL_EDIT` asks for this edit."""
    return os.environ.get("REAL_EDIT") == name


def sized(count, at_least=1):
    """A count of steps or samples, times `REAL_LENGTH`. At full length a program's steps take about 5 s."""
    return max(at_least, round(count * float(os.environ.get("REAL_LENGTH", 1))))
