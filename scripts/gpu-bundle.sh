# Makes build/gpu-bundle, from which a GPU machine with no network builds and tests Shardwire.
# Sourced by ./dev.

# What the build needs beside a compiler, CMake, Ninja and the CUDA Toolkit, by Debian 12's names.
BUNDLED_PACKAGES=(libboost1.74-dev libbsd-dev libbsd0 libcaf-core0.17 libcaf-dev libcaf-io0.17
  libcli11-dev libedit-dev libedit2 libexpected-dev libfmt-dev libfmt9 libgtest-dev libhwloc-dev
  libhwloc15 libhwy-dev libhwy1 libibverbs-dev libmd0 libspdlog-dev libspdlog1.10 libssl-dev libssl3
  libudev1 libxxhash-dev libxxhash0 nlohmann-json3-dev rapidjson-dev)

make_gpu_bundle() {
  command -v apt-get >/dev/null || die "the bundle carries Debian 12's packages; make it there"
  need_python lint
  local bundle=$BUILD/gpu-bundle size
  rm -rf "$bundle"
  mkdir -p "$bundle/packages"
  install "$ROOT/scripts/run-on-gpu.sh" "$bundle/run"
  # As they are in the working tree, where a file that Git knows may have been deleted.
  sources | tar -C "$ROOT" --null --files-from=- --ignore-failed-read -czf "$bundle/source.tar.gz"
  update_package_lists
  (cd "$bundle/packages" && apt-get download -qq "${BUNDLED_PACKAGES[@]}") >&2
  "$BUILD/python-lint/bin/pip" download --quiet --no-deps --dest "$bundle/packages" \
    "$(grep '^nanobind==' "$ROOT/scripts/requirements-lint.txt")" cloudpickle >&2
  size=$(du -sm "$bundle" | cut -f1)
  ((size <= 32)) || die "the bundle takes $size MiB, and must stay within 32; carry fewer packages"
  say "copy $bundle ($size MiB) to a machine with a GPU, and start its script, run"
}
