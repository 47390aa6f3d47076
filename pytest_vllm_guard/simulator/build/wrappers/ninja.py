"""Runs ninja, one at a time in a folder. Usage: ninja.py REAL_NINJA ARGUMENT...

Two ninjas corrupt a shared log. FlashInfer's own lock is for one module, while old releases build
all in one folder, and it is lost when its holder is killed and ninja lives on.
"""

import fcntl
import os
import sys

if __name__ == "__main__":
    folder = os.open(".", os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    os.set_inheritable(folder, True)
    os.execv(sys.argv[1], sys.argv[1:])
