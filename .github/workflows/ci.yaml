name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Free disk space for PyTorch and the test cluster
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Lint and test
        # The test cluster needs root.
        run: sudo env "PATH=$PATH" .ci/run

  test-slow:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Free disk space for PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: make test-slow

  push-image:
    if: github.ref_type == 'tag'
    needs: [test, test-slow]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        target: [cpu, cuda]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Free disk space for the image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build the image
        # The tag v1.2.3 produces OWNER/REPOSITORY:1.2.3-cpu and 1.2.3-cuda. Image names must be lowercase.
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$TARGET"
          echo "IMAGE=$image" >> "$GITHUB_ENV"
          make image IMAGE="$image"
      - name: Run the sample pipeline in the image
        run: docker run --rm "$IMAGE" trainyard run dataset=sample recipe=sample
      - name: Push the image
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          make push
