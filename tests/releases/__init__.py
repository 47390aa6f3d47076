"""These install several releases of vLLM and FlashInfer, and run the product on them."""
