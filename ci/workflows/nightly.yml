# Copy this to .github/workflows/, and set the repository variable VLLM_GUARD_REPOSITORY to the
# OWNER/NAME of pytest-vllm-guard.
name: vllm-guard, on the newest releases
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        gpu: [b200, h100]
    steps:
      - name: Make room for the wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.VLLM_GUARD_REPOSITORY }}
          path: .vllm-guard
          persist-credentials: false
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          activate-environment: true
          enable-cache: false
      - uses: actions/cache/restore@v4
        id: cache
        with:
          path: ~/.cache/pytest-vllm-guard
          key: vllm-guard-nightly-${{ matrix.gpu }}-${{ github.run_id }}
          restore-keys: vllm-guard-nightly-${{ matrix.gpu }}-
      # vLLM brings the FlashInfer that it pins.
      - run: uv pip install --upgrade vllm "cuda-toolkit[cccl,crt,cudart,curand,nvcc,nvvm]>=13"
      - run: .vllm-guard/ci/guard --guard-gpu=sim -m ${{ matrix.gpu }} -n 2 --dist worksteal
      - run: >-
          vllm-guard explore --guard-gpu=sim --gpu ${{ matrix.gpu }} --minutes 30
          --seed ${{ github.run_number }} --out guard-results/explore
        if: ${{ !cancelled() }}
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: ~/.cache/pytest-vllm-guard
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: vllm-guard-${{ matrix.gpu }}
          path: guard-results
