# Copy this to .github/workflows/, and set the repository variable VLLM_GUARD_REPOSITORY to the
# OWNER/NAME of pytest-vllm-guard. Name the tests that you want in the step that runs `simulate`.
name: vLLM's own kernel tests, simulated
on: pull_request
permissions:
  contents: read
jobs:
  simulated:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - name: Make room for the wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the version number comes from the tags
          submodules: recursive
          persist-credentials: false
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
          key: vllm-guard-own-tests-${{ github.run_id }}
          restore-keys: vllm-guard-own-tests-
      - run: .vllm-guard/ci/install-checkout
      - run: uv pip install ./.vllm-guard pytest-xdist tblib
      - run: >-
          vllm-guard simulate --gpu h100 -- pytest -n 2 --timeout=300 tests/kernels/core/test_activation.py
          --guard-json=guard-results/run.json --junitxml=guard-results/junit.xml
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: ~/.cache/pytest-vllm-guard
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: vllm-guard-own-tests
          path: guard-results
