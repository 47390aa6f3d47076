#!/bin/sh
# The model is made up, and has no weights. Run this through `vllm-guard rehearse`, from the root.
exec vllm serve ./examples/model --max-model-len 4096 --max-num-seqs 16
