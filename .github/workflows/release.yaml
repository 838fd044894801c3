# A tag such as v0.1.0 pushes both images, and drafts a release with the binaries, crates, wheel and chart.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  binaries:
    strategy:
      matrix:
        include:
          # The oldest runners, whose C library the most systems have.
          - { runner: ubuntu-22.04, system: linux-x86_64 }
          - { runner: ubuntu-22.04-arm, system: linux-aarch64 }
          - { runner: macos-15, system: macos-aarch64 }
          - { runner: windows-2025, system: windows-x86_64 }
    runs-on: ${{ matrix.runner }}
    defaults:
      run: { shell: bash }
    env:
      # The binary then needs no Visual C++ runtime.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C target-feature=+crt-static
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: cargo install --locked --path . --root skein --no-track
      - name: Try it, and pack
        run: |
          test "$(skein/bin/skein --version)" = "skein ${GITHUB_REF_NAME#v}"
          test "$(skein/bin/skein chat --backend cpu --temperature 0 'Count to 3.')" = "1, 2, 3."
          mkdir dist skein/completions
          for shell in bash fish zsh; do skein/bin/skein completions "$shell" > "skein/completions/skein.$shell"; done
          skein/bin/skein completions powershell > skein/completions/skein.ps1
          cp LICENSE README.md skein
          archive="dist/skein-${GITHUB_REF_NAME#v}-${{ matrix.system }}"
          if [ "$RUNNER_OS" = Windows ]; then 7z a "$archive.zip" skein; else tar -czf "$archive.tar.gz" skein; fi
      - uses: actions/upload-artifact@v4
        with: { name: "${{ matrix.runner }}", path: dist }

  packages:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: .ci/install packages
      - name: Pack the crates, the wheel and the chart
        run: |
          mkdir dist
          cargo package --workspace --locked --no-verify
          cp target/package/*.crate dist
          pipx run build --outdir dist sdk/python
          sed -i "s|^  repository: skein$|  repository: ghcr.io/${GITHUB_REPOSITORY,,}|" deploy/helm/skein/values.yaml
          helm package deploy/helm/skein --destination dist
      - uses: actions/upload-artifact@v4
        with: { name: packages, path: dist }

  images:
    needs: [test, binaries, packages]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: docker/login-action@v3
        with: { registry: ghcr.io, username: "${{ github.actor }}", password: "${{ github.token }}" }
      - name: Build, try and push
        run: |
          for target in cpu cuda; do
            image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$target"
            image="${image%-cpu}"
            docker build --file deploy/Dockerfile --target "$target" --tag "$image" .
            test "$(docker run --rm --read-only "$image" chat --backend cpu --temperature 0 'Count to 3.')" = "1, 2, 3."
            docker push "$image"
          done

  release:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: { merge-multiple: true }
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sums=$(sha256sum -- *)
          echo "$sums" > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes -- *
