"""These take too long for .ci/run, which runs only a slice. ci/matrix runs them all."""
