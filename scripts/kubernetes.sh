# Installs the programs of the tests' Kubernetes cluster. Sourced by ./dev.

# They are linked as build/kubernetes. Debian's packages are only unpacked: installing containerd
# would start a service on this machine.
need_kubernetes_programs() {
  need_packages iproute2 libseccomp2 openssl
  local home=$CACHE/kubernetes
  if [[ ! -x $home/conda/bin/kubelet ]]; then
    command -v micromamba >/dev/null ||
      die "the tests on Kubernetes take its programs from conda-forge; install micromamba"
    say "installing Kubernetes into $home"
    micromamba create --quiet -y -p "$home/conda" -c conda-forge \
      kubernetes-{server,node,client}=1.34 etcd coredns >&2 ||
      die "micromamba could not install Kubernetes; see its message above"
  fi
  if [[ ! -e $home/debian/unpacked ]]; then
    say "unpacking containerd into $home"
    update_package_lists
    mkdir -p "$home/debian"
    (
      cd "$home/debian"
      apt-get download -qq busybox-static containerd containernetworking-plugins runc
      for package in ./*.deb; do dpkg -x "$package" .; done
      rm ./*.deb
      touch unpacked
    ) >&2
  fi
  mkdir -p "$BUILD"
  ln -sfn "$home" "$BUILD/kubernetes"
}
