# Runs a command against Soft-RoCE in QEMU. Sourced by ./dev.
#
# The guest boots Debian's kernel, which has rdma_rxe, and sees this machine's files: the checkout,
# the current folder and the temporary folder writable, the rest read-only.

VM_MODULES=(virtio_pci virtio_net virtio_console 9pnet_virtio 9p crc32_generic dummy ib_uverbs
  rdma_ucm rdma_rxe veth)
# How long each try at booting may take. On a busy host an emulated CPU can lose its timer while
# the kernel starts, and the guest then hangs.
VM_BOOT_SECONDS=(90 180 300)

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

# The network of a lone guest.
lone_network() {
  cat <<'EOF'
ip link add d0 type dummy
ip link set d0 mtu 9000 up
ip address add 192.0.2.1/24 dev d0
rdma link add rxe0 type rxe netdev d0
EOF
}

# pair_network INDEX: eth0 and eth1 are rails, and eth2 has no RDMA.
pair_network() {
  local link=0 subnet
  for subnet in 192.0.2 198.51.100 203.0.113; do
    echo "ip address add $subnet.$(($1 + 1))/24 dev eth$link; ip link set eth$link mtu 9000 up"
    ((link == 2)) || echo "rdma link add rxe$link type rxe netdev eth$link"
    link=$((link + 1))
  done
  echo "export SHARDWIRE_VM_HOST=$1"
}

# write_guest_script NETWORK COMMAND...: what the guest runs once it sees this machine's files.
write_guest_script() {
  cat <<EOF
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
set -e
ip link set lo up
$1
ulimit -l unlimited -n 65536
: >/run/job/booted
until [[ -e /run/job/go ]]; do sleep 0.05; done
set +e
$(export -p)
cd $(printf %q "$PWD")
{ { $(printf '%q ' "${@:2}") </dev/null 3>&-; echo \$? >/run/job/status; } 2>&3 |
  cat >/dev/virtio-stdout 3>&-; } 3>&1 | cat >/dev/virtio-stderr
EOF
}

# start_guest JOB_FOLDER [QEMU OPTION...]: boots in the background, and adds QEMU's pid to GUESTS.
start_guest() {
  local job=$1 options=("${@:2}") folder count=0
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
    </dev/null >"$job/qemu" 2>&1 &
  GUESTS+=($!)
}

start_lone_guest() {
  mkdir "$JOB/0"
  write_guest_script "$(lone_network)" "$@" >"$JOB/0/run"
  start_guest "$JOB/0"
}

start_guest_pair() {
  local host link wires server=on
  for host in 0 1; do
    mkdir "$JOB/$host"
    write_guest_script "$(pair_network $host)" "$@" >"$JOB/$host/run"
    wires=()
    for link in 0 1 2; do
      # A hub's spare port takes what a downed link does not, or the sender's QEMU would block.
      wires+=(-netdev "stream,id=w$link,server=$server,addr.type=unix,addr.path=$JOB/wire$link"
        -netdev "hubport,id=h$link,hubid=$link,netdev=w$link" -netdev "hubport,id=n$link,hubid=$link"
        -netdev "hubport,id=spare$link,hubid=$link"
        -device "virtio-net-pci,netdev=n$link,mac=52:54:00:00:0$link:0$((host + 1))")
    done
    start_guest "$JOB/$host" "${wires[@]}"
    until [[ -S $JOB/wire2 ]] || ! kill -0 "${GUESTS[0]}" 2>/dev/null; do sleep 0.1; done
    server=off
  done
}

# guests_boot_within SECONDS
guests_boot_within() {
  local host deadline=$((SECONDS + $1))
  for host in "${!GUESTS[@]}"; do
    until [[ -e $JOB/$host/booted ]]; do
      if ((SECONDS > deadline)) || ! kill -0 "${GUESTS[host]}" 2>/dev/null; then
        tail -qn 10 "$JOB/$host"/{qemu,console} >&2 2>/dev/null
        return 1
      fi
      sleep 0.1
    done
  done
}

# boot_guests STARTER COMMAND...: no guest begins the command until all are up, so it runs once.
boot_guests() {
  local seconds
  for seconds in "${VM_BOOT_SECONDS[@]}"; do
    GUESTS=()
    "$@"
    guests_boot_within "$seconds" && return
    say "the VM did not boot within $seconds s"
    kill $(jobs -p) 2>/dev/null || true
    wait
    rm -rf "${JOB:?}"/*
  done
  die "the VM does not boot; see what QEMU or the kernel said above, and that 6 GiB a guest are free"
}

# finish_guest JOB_FOLDER PID: waits for it, and fails unless its command ran to the end.
finish_guest() {
  wait "$2" || die "QEMU failed: $(<"$1/qemu")"
  [[ -s $1/status ]] && return
  tail -n 30 "$1/console" >&2
  die "the VM ended before the command did"
}

# run_in_guests STARTER COMMAND...: exits with the worst status.
run_in_guests() {
  (($# > 1)) || die "name a command to run in the VM" 2
  need_vm_image
  JOB=$(mktemp -d)
  trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$JOB"' EXIT
  boot_guests "$@"
  local host
  for host in "${!GUESTS[@]}"; do : >"$JOB/$host/go"; done
  for host in "${!GUESTS[@]}"; do finish_guest "$JOB/$host" "${GUESTS[host]}"; done
  wait
  exit "$(sort -n "$JOB"/?/status | tail -n 1)"
}

run_in_vm() { run_in_guests start_lone_guest "$@"; }

# Runs one command in two guests that are wired only to each other.
run_in_vm_pair() { run_in_guests start_guest_pair "$@"; }
