#pragma once

/// By default a process listens only on loopback. In a job on several hosts, it listens instead on:
///
/// 1. the interface through which its host reaches the job's other hosts;
/// 2. its fastest other interface, if that is faster, and is InfiniBand or has a private address.
///    Peers try this one first, so that bulk data over TCP avoids a slow management port.
///
/// How the first interface is found depends on the launcher.
///
/// | Started by | The interface is the one that |
/// |---|---|
/// | `--on ssh` | the ssh connection arrived at |
/// | `--on slurm`, `srun`, or a Slurm job of several nodes | leads to the first node or to srun |
/// | `torchrun` | leads to `MASTER_ADDR` |
/// | `mpirun` | leads to an address of the host that runs Open MPI's `mpirun` |
/// | A Kubernetes indexed Job | leads to `SHARDWIRE_RENDEZVOUS` or `MASTER_ADDR` |
///
/// This also holds for a Python program that joins no mesh, and for a C++ `runtime` that is
/// constructed without settings. `--on local` gives its ranks the launcher's own `listen`.
///
/// A process listens on every address if none of those hosts is known, or if they all lead to
/// loopback, as when Debian maps a host's own name to 127.0.1.1. A bridge for containers, such as
/// `docker0`, is advertised to peers only by a host that has no other address.
///
/// The setting `listen` replaces this choice. If only `advertise` or `interfaces` is set, the
/// process listens on every address. If peers from another job connect over a third network, set
/// `SHARDWIRE_LISTEN=0.0.0.0`, or pass `--env SHARDWIRE_LISTEN=0.0.0.0` to the launcher.

#include <string>
#include <vector>

namespace shardwire {

/// A value for the setting `listen`: the addresses from which this host reaches `hosts`, which may
/// include itself. It is the wildcard if none of them leads anywhere but to loopback or to a bridge
/// for containers. Names are looked up, so it may block for as long as the resolver does.
std::string listen_toward(const std::vector<std::string>& hosts);

/// Puts this host's fastest interface on a private network first, if that is faster than those of
/// `listen`. A launcher often comes through a slow management port, which bulk data should avoid.
std::string with_fastest_interface(const std::string& listen);

} // namespace shardwire
