"""The benchmarks of docs/trials.md."""
