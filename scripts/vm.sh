# Runs a command against Soft-RoCE in QEMU. Sourced by ./dev.
#
# The guest boots Debian's kernel, which has rdma_rxe, and sees this machine's files: the checkout,
# the current folder and the temporary folder writable, the rest read-only.

VM_MODULES=(virtio_pci virtio_net virtio_console 9pnet_virtio 9p crc32_generic dummy ib_uverbs
  rdma_ucm rdma_rxe)

# Unpacks the kernel into the cache, without installing it, and makes its initramfs.
need_vm_image() {
  need_packages "${VM_PACKAGES[@]}"
  VM_IMAGE=$CACHE/vm-$({ echo "${VM_MODULES[*]}"; cat "$ROOT/scripts/vm-init"; } | cksum | cut -d' ' -f1)
  [[ -f $VM_IMAGE/initramfs ]] && return
  local work package version module
  mkdir -p "$CACHE"
  work=$(mktemp -d "$CACHE/unpack.XXXXXX")
  update_package_lists
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2; exit}')
  [[ -n $package ]] || die "apt has no linux-image-amd64; ./dev vm needs Debian on x86-64"
  say "unpacking $package into $VM_IMAGE"
  (cd "$work" && apt-get download -qq "$package" 2>/dev/null) || die "cannot download $package"
  dpkg -x "$work"/*.deb "$work/kernel"
  version=$(basename "$work"/kernel/lib/modules/*)
  /sbin/depmod -b "$work/kernel" "$version"
  mkdir -p "$work"/root/{bin,modules} "$work/image"
  cp /bin/busybox "$work/root/bin/"
  cp "$ROOT/scripts/vm-init" "$work/root/init"
  /sbin/modprobe -d "$work/kernel" -S "$version" --show-depends -a "${VM_MODULES[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
    while read -r module; do
      cp "$module" "$work/root/modules/"
      basename "$module" >>"$work/root/modules/order"
    done
  cp "$work"/kernel/boot/vmlinuz-* "$work/image/kernel"
  (cd "$work/root" && find . | cpio --quiet -o -H newc) >"$work/image/initramfs"
  mv -T "$work/image" "$VM_IMAGE" 2>/dev/null || true # Another run may have been faster.
  rm -rf "$work"
}

# The script that the guest runs once it sees this machine's files.
write_guest_script() {
  cat <<EOF
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
set -e
ip link set lo up
ip link add d0 type dummy
ip link set d0 mtu 9000 up
ip address add 192.0.2.1/24 dev d0
rdma link add rxe0 type rxe netdev d0
ulimit -l unlimited -n 65536
set +e
$(export -p)
cd $(printf %q "$PWD")
{ { $(printf '%q ' "$@") </dev/null 3>&-; echo \$? >/run/job/status; } 2>&3 |
  cat >/dev/virtio-stdout 3>&-; } 3>&1 | cat >/dev/virtio-stderr
EOF
}

run_in_vm() {
  (($#)) || die "usage: ./dev vm COMMAND [ARGUMENT...]" 2
  need_vm_image
  local job folder options=() count=0
  job=$(mktemp -d)
  # shellcheck disable=SC2064 # The folder's name is fixed now.
  trap "kill \$(jobs -p) 2>/dev/null || true; rm -rf '$job'" EXIT
  write_guest_script "$@" >"$job/run"
  share() {
    options+=(-virtfs "local,path=${2//,/,,},mount_tag=$1,security_model=none,multidevs=remap${3:-}")
  }
  share root / ,readonly=on
  share job "$job"
  while read -r folder; do
    [[ $folder == / ]] && continue
    share "w$((count++))" "$folder"
    echo "$folder" >>"$job/writable"
  done < <(realpath /tmp "${TMPDIR:-/tmp}" "$ROOT" "$PWD" | LC_ALL=C sort -u)
  mkfifo "$job/stdout" "$job/stderr"
  cat "$job/stdout" &
  cat "$job/stderr" >&2 &
  setpriv --pdeathsig KILL qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 6G -nic none \
    -display none -no-reboot -monitor none -serial "file:$job/console" \
    -kernel "$VM_IMAGE/kernel" -initrd "$VM_IMAGE/initramfs" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off" "${options[@]}" -device virtio-serial-pci \
    -chardev "file,id=out,path=$job/stdout" -device virtserialport,chardev=out,name=stdout \
    -chardev "file,id=err,path=$job/stderr" -device virtserialport,chardev=err,name=stderr \
    </dev/null >&2 &
  wait $! || die "QEMU failed"
  wait
  if [[ ! -s $job/status ]]; then
    tail -n 30 "$job/console" >&2
    die "the VM ended before the command did"
  fi
  exit "$(<"$job/status")"
}
