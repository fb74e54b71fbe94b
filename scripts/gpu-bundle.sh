# Makes build/gpu-bundle. Sourced by ./dev.

make_gpu_bundle() {
  need_cuda_toolkit
  need_packages patchelf
  build shardwire shardwire-bench agent conformance_test gpu_test
  local bundle=$BUILD/gpu-bundle program loader library
  rm -rf "$bundle"
  mkdir -p "$bundle/bin" "$bundle/lib"
  cp "$ROOT/scripts/run-on-gpu.sh" "$bundle/run"
  for program in "$BUILD"/bin/shardwire{,-bench} "$BUILD"/tests/bin/{agent,conformance_test,gpu_test}; do
    strip -o "$bundle/bin/${program##*/}" "$program"
    ldd "$program" | grep -o '/[^ ]*' | xargs cp -L -t "$bundle/lib"
  done
  # The driver needs these too, and they must be of the same C library.
  for library in libdl.so.2 libpthread.so.0 librt.so.1; do
    cp -L "$(g++ -print-file-name=$library)" "$bundle/lib"
  done
  for program in "$bundle"/bin/*; do
    loader=$(patchelf --print-interpreter "$program")
    patchelf --set-interpreter "lib/${loader##*/}" "$program"
    patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$program"
  done
  local size
  size=$(du -sm "$bundle" | cut -f1)
  ((size < 50)) || die "the bundle takes $size MiB, and must stay under 50"
  say "copy $bundle ($size MiB) to a machine with a GPU, and start its script, run"
}
