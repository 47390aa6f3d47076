"""Runs the same PTX on a Hopper card and in our executor, and compares the memory that it leaves.

    pytest -n8 ci/maintain/executor_on_card

It needs nvcc, compute-sanitizer, torch and Triton 3.6. Put the card's answer to each difference in
tests/simulator. docs/hardware.md says which parts have run on a card.
"""
