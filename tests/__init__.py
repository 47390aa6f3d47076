"""This project's own tests. The suites that it ships are kernel_tests and engine_tests."""
