# The programs of a Kubernetes cluster of one node. kubernetes_bed.py runs this as process 1 of new
# namespaces, in a folder that has the settings and the images. Every mount below is theirs alone.
set -euo pipefail
[[ $$ == 1 ]] || { echo "run this through kubernetes_bed.py" >&2 && exit 2; }
address=$1
shift

hostname bed
ip link set lo up
ip link add cni0 up type bridge
ip address add "$address/24" dev cni0

umount --recursive /sys
mount -t sysfs sysfs /sys
for folder in /run /var/lib /var/log /opt /sys/fs/cgroup; do
  mount -t tmpfs tmpfs $folder
done
for controllers in "$@"; do
  mount --mkdir -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/$controllers"
done
# The kubelet would change these for the whole machine, so it gets copies.
for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
  cat "/proc/sys/$setting" >"/run/${setting##*/}"
  mount --bind "/run/${setting##*/}" "/proc/sys/$setting"
done
mount --make-rshared /

containerd --config containerd.toml &>containerd.log &
etcd --data-dir /run/etcd &>etcd.log &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=pki --advertise-address="$address" \
  --token-auth-file=tokens --service-account-issuer=bed --service-account-key-file=accounts.key \
  --service-account-signing-key-file=accounts.key --service-cluster-ip-range=10.96.0.0/24 \
  --kubelet-preferred-address-types=InternalIP &>apiserver.log &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 0.2; done
for image in ./*.tar; do
  ctr --namespace k8s.io images import "$image"
done
until kubectl get --raw /readyz; do sleep 1; done

kube-scheduler --kubeconfig=kubeconfig --leader-elect=false &>scheduler.log &
kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --root-ca-file=pki/apiserver.crt \
  --flex-volume-plugin-dir=/run/volumes &>controllers.log &
coredns -conf Corefile &>coredns.log &
kubelet --kubeconfig=kubeconfig --node-ip="$address" --cluster-dns="$address" \
  --cluster-domain=cluster.local --resolv-conf= --eviction-hard= --image-gc-high-threshold=100 \
  --cgroups-per-qos=false --enforce-node-allocatable= --make-iptables-util-chains=false \
  --volume-plugin-dir=/run/volumes &>kubelet.log &
wait -n
