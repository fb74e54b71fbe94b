// Keeps PyTorch from freeing a storage's memory in place. A reference to a tensor keeps only the
// storage object, and PyTorch has no call that holds the allocation, or that makes a storage
// resizable again. So this changes two fields of `c10::StorageImpl`, and puts them back afterwards.
// Giving a storage shareable memory changes the same fields for good. _storage.py finds them in the
// PyTorch that is loaded, by looking at two storages whose contents it knows. If this PyTorch lays
// them out differently, the user gets a warning and no memory is held.
//
// The two fields are the storage's deleter and its resizable flag.

#include "storage_holds.hpp"

#include <pthread.h>

#include <memory_resource>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "objects.hpp"
#include "shardwire/transport/shm/shareable.hpp"
#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire::python {
namespace {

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

  static bool is_held(const storage_fields& storage) {
    return storage.deleter == delete_unless_held;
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
  std::pmr::unsynchronized_pool_resource nodes_; ///< `malloc` would take most of a hold's time.
  std::pmr::unordered_map<void*, allocation> by_context_{&nodes_};
};

storage_fields& fields_of(nb::handle storage, size_t offset) {
  static const nb::handle name = PyUnicode_InternFromString("_cdata");
  return *reinterpret_cast<storage_fields*>(nb::cast<uintptr_t>(storage.attr(name)) + offset);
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
  static std::pmr::unordered_map<storage_fields*, int64_t>& holds() {
    static auto* all = new std::pmr::unordered_map<storage_fields*, int64_t>{
        new std::pmr::unsynchronized_pool_resource};
    return *all;
  }

  nb::tuple storages_;
  std::vector<storage_fields*> fixed_;
};

/// What a storage that has been moved owns.
struct moved_memory {
  std::shared_ptr<void> block;
  std::shared_ptr<void> old;
};

/// Moves none if one is in use, and then gives that one's index.
std::optional<size_t> move_to_shareable(const nb::list& storages, size_t offset) {
  std::vector<storage_fields*> moving;
  dims sizes;
  for (size_t i = 0; i < storages.size(); ++i) {
    auto& fields = fields_of(storages[i], offset);
    if (shareable_segment::find(static_cast<std::byte*>(fields.data), fields.bytes))
      continue;
    if (held_allocations::is_held(fields))
      return i;
    moving.push_back(&fields);
    sizes.push_back(fields.bytes);
  }
  if (moving.empty())
    return std::nullopt;
  auto blocks = or_raise(allocate_shareable_blocks(sizes));
  // One at a time and under the GIL, so that only one exists twice and no thread sees it half
  // moved.
  for (size_t i = 0; i < moving.size(); ++i) {
    auto& fields = *moving[i];
    shareable_segment::prepare(static_cast<std::byte*>(blocks[i].get()), sizes[i]);
    std::memcpy(blocks[i].get(), fields.data, sizes[i]);
    auto* owned = new moved_memory{std::move(blocks[i])};
    if (fields.context != nullptr)
      owned->old = {fields.context, fields.deleter};
    if (fields.is_resizable) // Otherwise a NumPy array may be using it.
      owned->old.reset();
    fields.data = owned->block.get();
    fields.context = owned;
    fields.deleter = [](void* context) { delete static_cast<moved_memory*>(context); };
  }
  return std::nullopt;
}

} // namespace

void bind_storage_holds(nb::module_& core) {
  nb::class_<kept_storages>(core, "KeptStorages", nb::is_weak_referenceable())
      .def(nb::init<const nb::list&, size_t>());
  core.def("move_to_shareable", move_to_shareable);
  nb::class_<fixed_storages>(core, "FixedStorages").def(nb::init<const nb::list&, size_t>());
}

} // namespace shardwire::python
