"""The import paths that users' tests may rely on. Each type is defined with its subject."""
