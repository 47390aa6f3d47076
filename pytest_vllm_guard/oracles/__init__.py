"""What is right, worked out without the libraries under test."""
