"""Compiles DeepGEMM's kernels to PTX, for the stand-in. Usage: ptx_nvcc.py NVCC ARGUMENT..."""

from __future__ import annotations

import os
import sys

if __name__ == "__main__":
    command = ["--ptx" if word in ("-cubin", "--cubin") else word for word in sys.argv[1:]]
    os.execv(command[0], command)
