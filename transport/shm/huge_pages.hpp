#pragma once

#include <cstddef>
#include <memory>

namespace shardwire {

inline constexpr size_t huge_page = 2 << 20;

/// A shared `mmap` of a whole file, at an address where huge pages can be mapped as such.
void* map_for_huge_pages(int file, size_t size, int protection);

/// Backs whole, aligned huge pages of such a mapping now, and keeps their content. Where the kernel
/// cannot (before Linux 6.1, or with none free), the memory gets small pages as it is used.
void use_huge_pages(std::byte* begin, size_t size);

/// The same for any aligned memory that has been touched.
void collapse_pages(std::byte* begin, size_t size);

/// New ordinary memory, or null. Faults on small pages would take longer than a copy into it. It
/// goes back to the system as soon as it ends.
std::shared_ptr<void> map_new_huge_pages(size_t size);

} // namespace shardwire
