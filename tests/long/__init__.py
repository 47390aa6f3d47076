"""These take too long for .ci/run, so ci/matrix runs them."""
