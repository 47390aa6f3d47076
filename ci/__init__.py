"""Scripts for CI and for maintainers. Run one from the checkout, as `python -m ci.FOLDER.NAME`."""
