"""Runs tests in other processes, so that a crash or a hang fails only its own test.

pytest, or an xdist worker    the supervisor: enforces limits, diagnoses and reports
 └ reaper                     ends everything below it when the supervisor or fork server ends
    └ fork server             a second pytest, which collects once and never touches CUDA
       └ test process         a fork of the fork server, which runs tests
"""
