"""The stand-in for NVIDIA's libraries. calls.toml lists the calls that it models."""
