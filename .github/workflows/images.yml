# Publishes the Dockerfile's two images to the repository's own registry, once the CPU image has passed its check.
name: Images

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

# Runs of one branch take turns, so that an older commit's image can't replace a newer one's.
concurrency: images-${{ github.ref }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: make image-check

  publish:
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda]
    steps:
      - name: Free the disk for CUDA's libraries
        if: matrix.target == 'cuda'
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - uses: actions/checkout@v5
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ secrets.GITHUB_TOKEN }}
      # The main branch gives the tags `cpu` and `cuda`, and the release v1.2.3 gives `1.2.3-cpu` and `1.2.3-cuda`.
      - id: names
        uses: docker/metadata-action@v5
        with:
          images: ghcr.io/${{ github.repository }}
          flavor: latest=false
          tags: |
            type=raw,value=${{ matrix.target }},enable={{is_default_branch}}
            type=semver,pattern={{version}},suffix=-${{ matrix.target }}
            type=sha,suffix=-${{ matrix.target }}
      # With the cache, a change of source leaves the dependencies' layers as they were, and users needn't pull them again.
      - uses: docker/build-push-action@v6
        with:
          context: .
          target: ${{ matrix.target }}
          push: true
          tags: ${{ steps.names.outputs.tags }}
          labels: ${{ steps.names.outputs.labels }}
          cache-from: type=gha,scope=${{ matrix.target }}
          cache-to: type=gha,scope=${{ matrix.target }},ignore-error=true
