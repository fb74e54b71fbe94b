#pragma once

#include <rdma/fabric.h>

#include <memory>

#include "shardwire/base/error.hpp"

namespace shardwire {

/// libfabric, loaded at run time so that one binary runs with and without it. Its other functions
/// are inline, and dispatch through the objects that these make.
struct fabric_api {
  decltype(&::fi_version) version;
  decltype(&::fi_getinfo) getinfo;
  decltype(&::fi_dupinfo) dupinfo;
  decltype(&::fi_freeinfo) freeinfo;
  decltype(&::fi_fabric) fabric;
  const char* (*strerror)(int);

  static expected<const fabric_api*> load();

  /// Turns a call's negative result into `errc::unavailable`.
  expected<void> check(int64_t result, const std::string& what) const;
};

struct fabric_closer {
  void operator()(auto* object) const { fi_close(&object->fid); }
};

/// Owns one of libfabric's objects.
template <class T>
using fabric_ptr = std::unique_ptr<T, fabric_closer>;

/// Lets a function of libfabric fill a `fabric_ptr`.
template <class T>
class fabric_output {
public:
  explicit fabric_output(fabric_ptr<T>& owner) : owner_(owner) {}
  fabric_output(const fabric_output&) = delete;
  ~fabric_output() { owner_.reset(made_); }

  operator T**() { return &made_; } // NOLINT(*-explicit-constructor): it stands for that argument.

private:
  fabric_ptr<T>& owner_;
  T* made_ = nullptr;
};

} // namespace shardwire
