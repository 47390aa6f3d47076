"""The kinds of request that both the miniature and a live server get, each with its oracle."""
