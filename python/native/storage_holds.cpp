// Keeps PyTorch from freeing a storage's memory in place. A reference to a tensor keeps only the
// storage object, and PyTorch has no call that holds the allocation, or that makes a storage
// resizable again. So this changes two fields of `c10::StorageImpl`, and puts them back afterwards.
// _storage.py finds them in the PyTorch that is loaded.

#include "storage_holds.hpp"

#include <pthread.h>

#include <mutex>
#include <unordered_map>
#include <vector>

namespace shardwire::python {
namespace {

namespace nb = nanobind;

using storage_deleter = void (*)(void*);

/// From `data_ptr_` to `resizable_`.
struct storage_fields {
  void* data;
  storage_deleter deleter;
  void* context; ///< The deleter's argument.
  uint64_t device;
  int64_t bytes;
  bool is_size_symbolic;
  bool is_resizable;
};

/// Allocations whose deleter is `delete_unless_held`. PyTorch may call that on any thread.
class held_allocations {
public:
  /// A forked child goes on with the same one, since its storages have that deleter too.
  static held_allocations& instance() {
    static auto* all = [] {
      auto unlock = [] { instance().mutex_.unlock(); };
      ::pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new held_allocations;
    }();
    return *all;
  }

  void hold(storage_fields& storage) {
    std::lock_guard lock{mutex_};
    auto& one = by_context_[storage.context];
    ++one.holds;
    if (storage.deleter != delete_unless_held) {
      one.deleter = std::exchange(storage.deleter, delete_unless_held);
      ++one.storages;
    }
  }

  /// `context` is what the storage had at `hold`.
  void release(storage_fields& storage, void* context) {
    std::unique_lock lock{mutex_};
    auto& one = by_context_.at(context);
    if (--one.holds == 0 && storage.context == context && storage.deleter == delete_unless_held) {
      storage.deleter = one.deleter;
      --one.storages;
    }
    delete_if_due(lock, context);
  }

private:
  struct allocation {
    storage_deleter deleter = nullptr;
    int64_t holds = 0;
    int64_t storages = 0; ///< Several can share a context that counts its references.
    int64_t deferred = 0;
  };

  static void delete_unless_held(void* context) {
    auto& all = instance();
    std::unique_lock lock{all.mutex_};
    auto& one = all.by_context_.at(context);
    --one.storages;
    ++one.deferred;
    all.delete_if_due(lock, context);
  }

  void delete_if_due(std::unique_lock<std::mutex>& lock, void* context) {
    auto& one = by_context_.at(context);
    if (one.holds > 0)
      return;
    auto deleter = one.deleter;
    auto calls = std::exchange(one.deferred, 0);
    if (one.storages == 0)
      by_context_.erase(context);
    lock.unlock(); // A deleter may take the GIL.
    for (; calls > 0; --calls)
      deleter(context);
  }

  std::mutex mutex_;
  std::unordered_map<void*, allocation> by_context_;
};

storage_fields& fields_of(nb::handle storage, size_t offset) {
  return *reinterpret_cast<storage_fields*>(nb::cast<uintptr_t>(storage.attr("_cdata")) + offset);
}

/// While it lives, memory that these storages give up is not freed.
class kept_storages {
public:
  kept_storages(const nb::list& storages, size_t offset) : storages_(storages) {
    for (auto storage : storages)
      if (auto& fields = fields_of(storage, offset); fields.context != nullptr)
        held_.emplace_back(&fields, fields.context);
    for (auto [fields, context] : held_)
      held_allocations::instance().hold(*fields);
  }

  kept_storages(const kept_storages&) = delete;

  ~kept_storages() {
    for (auto [fields, context] : held_)
      held_allocations::instance().release(*fields, context);
  }

private:
  nb::tuple storages_;
  std::vector<std::pair<storage_fields*, void*>> held_;
};

/// While it lives, PyTorch refuses to resize these storages.
class fixed_storages {
public:
  fixed_storages(const nb::list& storages, size_t offset) : storages_(storages) {
    for (auto storage : storages)
      fixed_.push_back(&fields_of(storage, offset));
    std::erase_if(fixed_, [](auto* one) { return !one->is_resizable && !holds().contains(one); });
    for (auto* fields : fixed_) {
      ++holds()[fields];
      fields->is_resizable = false;
    }
  }

  fixed_storages(const fixed_storages&) = delete;

  ~fixed_storages() {
    for (auto* fields : fixed_)
      if (--holds()[fields] == 0) {
        holds().erase(fields);
        fields->is_resizable = true;
      }
  }

private:
  /// Guarded by the GIL.
  static std::unordered_map<storage_fields*, int64_t>& holds() {
    static auto* all = new std::unordered_map<storage_fields*, int64_t>;
    return *all;
  }

  nb::tuple storages_;
  std::vector<storage_fields*> fixed_;
};

} // namespace

void bind_storage_holds(nb::module_& core) {
  nb::class_<kept_storages>(core, "KeptStorages").def(nb::init<const nb::list&, size_t>());
  nb::class_<fixed_storages>(core, "FixedStorages").def(nb::init<const nb::list&, size_t>());
}

} // namespace shardwire::python
