"""Runs tests in other processes, so that a crash or a hang fails only its own test.

pytest, or an xdist worker    supervisor: deadlines, diagnosis and reports
 └ reaper                     ends all below it when the supervisor or the host goes
    └ host                    a second pytest: collects once, never touches CUDA
       └ executor             forked from the host: runs tests
"""
