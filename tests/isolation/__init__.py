"""These crash and hang real processes under --guard."""
