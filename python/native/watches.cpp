// Tells in one pass whether the objects that make up some weights are still as they were. Asking
// PyTorch about each of 50,000 tensors would take longer than moving them. _unchanged.py says what
// to look at.

#include <nanobind/stl/array.h>

#include "objects.hpp"

namespace shardwire::python {
namespace {

/// Remembers the addresses in some objects, and keeps neither tensors nor modules alive.
///
/// An object is added after the one that refers to it. So a check looks at it only once it has seen
/// that reference again, which proves that some object still lives at that address.
class watch {
public:
  /// The places in bytes of: a tensor's pointer to its `TensorImpl`; in that, the pointer to the
  /// storage, and the end of the fields after it that describe the view; and in a `StorageImpl`,
  /// the address and the size of its memory.
  explicit watch(const std::array<size_t, 5>& places)
      : impl_(places[0]),
        view_begin_(places[1]),
        view_end_(places[2]),
        data_(places[3]),
        size_(places[4]) {}

  /// The keys and values of a dict.
  void add_items(const nb::dict& all) {
    for (auto [key, value] : all)
      kept_.append(key);
    add({all.ptr(), kind::items});
  }

  /// What iterating gives. Those objects are kept alive.
  void add_members(nb::handle all) {
    kept_.extend(all);
    add({all.ptr(), kind::members});
  }

  /// What a dict, or an object's `__dict__`, has under these names.
  void add_entries(nb::handle owner, const nb::tuple& names) {
    kept_.append(names);
    add({owner.ptr(), kind::entries, names.ptr()});
  }

  /// The same for attributes that are slots, or those of a class.
  void add_attributes(nb::handle owner, const nb::tuple& names) {
    kept_.append(names);
    add({owner.ptr(), kind::attributes, names.ptr()});
  }

  /// Its memory, shape, strides, dtype and write counter.
  void add_tensor(nb::handle tensor, bool has_memory) {
    const auto* impl = word_at<const std::byte*>(tensor.ptr(), impl_);
    add({tensor.ptr(), kind::tensor, nullptr, impl, word_at<const std::byte*>(impl, view_begin_)});
    if (has_memory)
      tensors_.push_back(tensor.ptr());
  }

  bool is_unchanged() const {
    const auto* expected = words_.data();
    auto is_next = [&expected](auto word) { return *expected++ == as_word(word); };
    for (size_t i = 0; i < objects_.size(); ++i) {
      if (constexpr size_t ahead = 24; i + ahead < objects_.size())
        prefetch(objects_[i + ahead]);
      if (!look_at(objects_[i], is_next))
        return false;
    }
    return true;
  }

  /// Those of the tensors that have memory, unless something has changed.
  std::optional<nb::list> storages() const {
    if (!is_unchanged())
      return std::nullopt;
    std::vector<nb::object> held; // Other threads may run during a call.
    held.reserve(tensors_.size());
    for (auto* one : tensors_)
      held.push_back(nb::borrow(one));
    nb::list all;
    auto method = nb::steal(PyUnicode_InternFromString("untyped_storage"));
    for (const auto& one : held)
      all.append(one.attr(method)());
    return all;
  }

private:
  enum class kind : uint8_t { items, members, entries, attributes, tensor };

  struct watched {
    PyObject* object = nullptr;
    kind what{};
    PyObject* names = nullptr;
    const std::byte* impl = nullptr; ///< These two are a tensor's.
    const std::byte* storage = nullptr;
    std::array<const std::byte*, 3> hints{}; ///< A dict, and its keys and values, to prefetch.
  };

  template <class Word>
  static uintptr_t as_word(Word word) {
    return std::bit_cast<uintptr_t>(word);
  }

  template <class Word = uintptr_t>
  static Word word_at(const void* object, size_t place) {
    Word word{};
    std::memcpy(static_cast<void*>(&word), static_cast<const std::byte*>(object) + place,
                sizeof(uintptr_t));
    return word;
  }

  static nb::object dict_of(PyObject* owner) {
    return PyDict_Check(owner) ? nb::borrow(owner)
                               : nb::steal(PyObject_GenericGetDict(owner, nullptr));
  }

  void add(watched one) {
    if (one.what == kind::items || one.what == kind::entries) {
      auto dict = dict_of(one.object);
      // These are the last two fields of every CPython's dict. A wrong hint costs only time.
      if (PyDict_Size(dict.ptr()) > 0)
        one.hints = {reinterpret_cast<const std::byte*>(dict.ptr()),
                     word_at<const std::byte*>(dict.ptr(), 4 * sizeof(uintptr_t)),
                     word_at<const std::byte*>(dict.ptr(), 5 * sizeof(uintptr_t))};
    }
    if (objects_.empty() || Py_TYPE(objects_.back().object) != Py_TYPE(one.object))
      types_.add(nb::handle{one.object}.type());
    look_at(objects_.emplace_back(one), [this](auto word) {
      words_.push_back(as_word(word));
      return true;
    });
  }

  /// GCC drops a call of a function that only prefetches.
  [[gnu::always_inline]] void prefetch(const watched& one) const {
    __builtin_prefetch(one.object);
    __builtin_prefetch(reinterpret_cast<const std::byte*>(one.object) + 16);
    if (auto [dict, keys, values] = one.hints; dict != nullptr) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(one.object) - 32);
      __builtin_prefetch(dict);
      __builtin_prefetch(dict + 40);
      for (int line = 0; line < (one.what == kind::entries ? 5 : 2); ++line)
        __builtin_prefetch((values != nullptr ? values : keys) + line * ptrdiff_t{64});
    }
    if (one.what != kind::tensor)
      return;
    for (auto place : {view_begin_, view_begin_ + 64, view_begin_ + 128, view_end_ - 1})
      __builtin_prefetch(one.impl + place);
    __builtin_prefetch(one.storage + data_);
    __builtin_prefetch(one.storage + size_);
  }

  /// Gives each word to `take`, until that says false.
  template <class Take>
  bool look_at(const watched& one, const Take& take) const {
    if (!take(Py_TYPE(one.object)))
      return false;
    switch (one.what) {
      case kind::items: return look_at_items(one.object, take);
      case kind::members: return look_at_members(one.object, take);
      case kind::tensor: return look_at_tensor(one, take);
      default: return look_at_names(one, take);
    }
  }

  static bool look_at_items(PyObject* all, const auto& take) {
    auto count = PyDict_Size(all);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    bool is_same = take(count);
    for (Py_ssize_t place = 0; is_same && count-- > 0;)
      is_same = PyDict_Next(all, &place, &key, &value) != 0 && take(key) && take(value);
    return is_same;
  }

  static bool look_at_members(nb::handle all, const auto& take) {
    if (!take(nb::len(all)))
      return false;
    for (auto member : all) // NOLINT(readability-use-anyofallof): its iterator is no standard one.
      if (!take(member.ptr()))
        return false;
    return true;
  }

  static bool look_at_names(const watched& one, const auto& take) {
    auto owner = one.what == kind::entries ? dict_of(one.object) : nb::borrow(one.object);
    for (Py_ssize_t i = 0, count = PyTuple_Size(one.names); i < count; ++i) {
      auto* name = PyTuple_GetItem(one.names, i);
      if (!take(one.what == kind::entries ? PyDict_GetItemWithError(owner.ptr(), name)
                                          : nb::getattr(owner, name, nb::none()).ptr()))
        return false;
    }
    return true;
  }

  bool look_at_tensor(const watched& one, const auto& take) const {
    if (!take(word_at(one.object, impl_)))
      return false;
    for (auto place = view_begin_; place < view_end_; place += sizeof(uintptr_t))
      if (!take(word_at(one.impl, place)))
        return false;
    return one.storage == nullptr ||
           (take(word_at(one.storage, data_)) && take(word_at(one.storage, size_)));
  }

  size_t impl_, view_begin_, view_end_, data_, size_;
  std::vector<watched> objects_;
  std::vector<uintptr_t> words_;
  std::vector<PyObject*> tensors_;
  nb::list kept_; ///< These two keep other objects from taking the addresses of names and classes.
  nb::set types_;
};

} // namespace

void bind_watches(nb::module_& core) {
  nb::class_<watch>(core, "Watch")
      .def(nb::init<const std::array<size_t, 5>&>())
      .def("add_items", &watch::add_items)
      .def("add_members", &watch::add_members)
      .def("add_entries", &watch::add_entries)
      .def("add_attributes", &watch::add_attributes)
      .def("add_tensor", &watch::add_tensor)
      .def("is_unchanged", &watch::is_unchanged)
      .def("storages", &watch::storages);
}

} // namespace shardwire::python
