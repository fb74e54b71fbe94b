"""Where members run, and how links between them are cut."""

import json
import socket
import subprocess
import sys
import time


class Host:
    def __init__(self, name, address, family, deputy):
        self.name = name
        self.address = address
        self.family = family
        self.deputy = deputy

    def request(self, name, **arguments):
        """Gives the connection. The first waits for the deputy to start."""
        deadline = time.monotonic() + 300
        while (connection := socket.socket(self.family)).connect_ex(self.deputy):
            connection.close()
            if time.monotonic() > deadline:
                raise TimeoutError(f"the deputy of {self.name} does not answer")
            time.sleep(0.1)
        with connection:
            connection.sendall(json.dumps([name, arguments]).encode() + b"\n")
            return connection.makefile("rw")

    def ask(self, name, **arguments):
        with self.request(name, **arguments) as stream:
            return json.loads(stream.readline())

    def shell(self, script):
        status, errors = self.ask("shell", script=script)
        if status != 0:
            raise RuntimeError(f"on {self.name}, `{script}` failed: {errors}")


def start_deputy(place, *wrapper):
    return subprocess.Popen([*wrapper, sys.executable, "-m", "chaos", "--deputy", place])


class Namespaces:
    """Three network namespaces on a bridge. nftables drops what crosses a partition."""

    patience = 4
    transports = ["shm", "tcp"]
    ways = ["patched", "relayed"]
    cast = {
        "trainer": [0, 1],
        "generator": [2, 2, 0],
        "churner": [0, 0, 1, 2],
        "table_rank": [0, 0, 1],
        "store_launcher": [1],
        "store_client": [1, 2],
        "stranger": [0],
    }
    links = [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)]

    def __init__(self, folder):
        self.hosts = []
        subprocess.run(["ip", "link", "add", "switch", "up", "type", "bridge"], check=True)
        for i in range(3):
            host = Host(f"host{i}", f"10.78.0.{i + 1}", socket.AF_UNIX, f"{folder}/deputy{i}")
            deputy = start_deputy(host.deputy, "unshare", "--net")
            host.shell("ip link set lo up")
            pair = f"to{i} up master switch type veth peer name eth0 netns {deputy.pid}"
            subprocess.run(["ip", "link", "add", *pair.split()], check=True)
            host.shell(f"""ip address add {host.address}/24 dev eth0; ip link set eth0 up
                nft 'add table ip chaos; add set ip chaos cut {{ type ipv4_addr; }}
                     add chain ip chaos in {{ type filter hook input priority 0; }}
                     add rule ip chaos in ip saddr @cut drop'""")
            self.hosts.append(host)

    def set_link(self, link, is_up):
        """A link has one direction. Gives the hosts between which it lies."""
        source, target = (self.hosts[i] for i in link)
        verb = "delete" if is_up else "add"
        target.shell(f"nft {verb} element ip chaos cut '{{ {source.address} }}'")
        return [source.name, target.name]


class VmPair:
    """The guests of ./dev vm-pair. Their two rails are cut, and the third link never is."""

    patience = 20
    transports = ["verbs"]
    ways = ["patched"]
    cast = {"trainer": [0, 1], "generator": [1], "churner": [0, 1], "table_rank": [0, 1]}
    links = [(0, "eth0"), (1, "eth0"), (0, "eth1"), (1, "eth1")]
    addresses = ["203.0.113.1", "203.0.113.2"]
    port = 7000

    def __init__(self, _):
        start_deputy(self.addresses[0])
        self.hosts = [
            Host(f"host{i}", address, socket.AF_INET, (address, self.port))
            for i, address in enumerate(self.addresses)
        ]

    def set_link(self, link, is_up):
        self.hosts[link[0]].shell(f"ip link set {link[1]} {'up' if is_up else 'down'}")
        return [host.name for host in self.hosts]
