"""Plain data shared by every layer. Nothing here imports pytest or torch."""
