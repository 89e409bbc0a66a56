name: main2main

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: main2main

jobs:
  verify:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      REQUIRE_ALL_TOOLS: "1"
    outputs:
      commit: ${{ steps.fetch.outputs.commit }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for the environments, of about 10 GB each
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - name: Allow the user namespaces that the tests of Mooncake and Ray run in
        run: sudo sysctl --ignore --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: make system-tools
      - id: fetch
        run: |
          commit=$(make fetch VLLM=main)
          echo "commit=$commit" >> "$GITHUB_OUTPUT"
      - run: make drift-main
      # Also after a report with breaks, because the tests may show more.
      - run: make test VLLM=main
        if: ${{ !cancelled() && steps.fetch.outcome == 'success' }}

  # A job of its own, so that no code of vLLM runs beside a token that can write.
  propose:
    needs: verify
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
      - run: |
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
      - run: make propose-pin
        env:
          COMMIT: ${{ needs.verify.outputs.commit }}
          GH_TOKEN: ${{ github.token }}
