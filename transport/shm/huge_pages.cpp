#include "shardwire/transport/shm/huge_pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace shardwire {
namespace {

constexpr int collapse = 25; ///< MADV_COLLAPSE, which glibc 2.36 lacks.
constexpr int populate = 22; ///< MADV_POPULATE_READ.

} // namespace

void* map_for_huge_pages(int file, size_t size, int protection) {
  if (size < huge_page)
    return ::mmap(nullptr, size, protection, MAP_SHARED, file, 0);
  auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  size = (size + page - 1) / page * page;
  void* room = ::mmap(nullptr, size + huge_page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED)
    return room;
  auto lead = -reinterpret_cast<uintptr_t>(room) % huge_page;
  auto* start = static_cast<std::byte*>(room) + lead;
  void* base = ::mmap(start, size, protection, MAP_SHARED | MAP_FIXED, file, 0);
  if (base == MAP_FAILED)
    ::munmap(start, size);
  if (lead > 0)
    ::munmap(room, lead);
  ::munmap(start + size, huge_page - lead);
  return base;
}

void use_huge_pages(std::byte* begin, size_t size) {
  // The kernel collapses only what has some page already.
  for (size_t at = 0; at < size; at += huge_page)
    if (::madvise(begin + at, 1, populate) != 0)
      return;
  collapse_pages(begin, size);
}

void collapse_pages(std::byte* begin, size_t size) {
  ::madvise(begin, size, collapse);
}

std::shared_ptr<void> map_new_huge_pages(size_t size) {
  auto mapped = size + huge_page;
  void* room = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED)
    return nullptr;
  auto* first = static_cast<std::byte*>(room) + -reinterpret_cast<uintptr_t>(room) % huge_page;
  ::madvise(first, size / huge_page * huge_page, MADV_HUGEPAGE);
  return {first, [room, mapped](void*) { ::munmap(room, mapped); }};
}

} // namespace shardwire
