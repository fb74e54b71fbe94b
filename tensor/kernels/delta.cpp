#include "shardwire/tensor/kernels/delta.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "shardwire/tensor/kernels/copy_loop.hpp"
#include "shardwire/tensor/kernels/delta_kernels.hpp"

namespace shardwire {

namespace {

constexpr int64_t line_bytes = 64;

template <class Element>
Element load_element(const std::byte* from) {
  Element value{};
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// Calls `work` with a value of the signed type of that size.
template <class Work>
auto with_element_type(int64_t size, const Work& work) {
  return size == 1   ? work(int8_t{})
         : size == 2 ? work(int16_t{})
         : size == 4 ? work(int32_t{})
                     : work(int64_t{});
}

/// From one bit for each byte to one for each element, at its first byte.
template <size_t Size>
uint64_t first_bytes_of(uint64_t mask) {
  for (size_t width = 1; width < Size; width *= 2)
    mask |= mask >> width;
  return mask & ~uint64_t{0} / ((1U << Size) - 1);
}

/// Lists the offsets of the elements whose bits are set. Most lines have none and few have several,
/// so a branch for each would be mispredicted too often. It goes round the lines that have any
/// left.
template <size_t Size, size_t Lines>
size_t list_offsets(std::array<uint64_t, Lines>& masks, int64_t lines, uint16_t* offsets) {
  std::array<uint16_t, Lines> open; // NOLINT(*-member-init): these two are written first.
  std::array<uint16_t, Lines> next; // NOLINT(*-member-init)
  size_t left = 0;
  size_t total = 0;
  for (int64_t line = 0; line < lines; ++line) {
    auto mask = first_bytes_of<Size>(masks[line]);
    masks[left] = mask;
    open[left] = line;
    left += mask != 0 ? 1 : 0;
  }
  for (size_t i = 0; i < left; ++i) {
    next[i] = total;
    total += std::popcount(masks[i]);
  }
  while (left > 0)
    for (size_t i = 0, count = std::exchange(left, 0); i < count; ++i) {
      auto mask = masks[i];
      offsets[next[i]] = open[i] * line_bytes + std::countr_zero(mask);
      masks[left] = mask &= mask - 1;
      open[left] = open[i];
      next[left] = next[i] + 1;
      left += mask != 0 ? 1 : 0;
    }
  return total;
}

template <class Element>
bool find_changes_in(const std::byte* now, std::byte* base, int64_t count, size_t most,
                     std::vector<element_change>& found) {
  using bits = std::make_unsigned_t<Element>;
  constexpr int64_t size = sizeof(Element);
  constexpr int64_t batch_lines = 128; // Few enough that they are still in the first cache.
  auto change_at = [=](int64_t offset) {
    auto value = load_element<bits>(now + offset);
    auto step = static_cast<Element>(value - load_element<bits>(base + offset));
    std::memcpy(base + offset, &value, size);
    return element_change{static_cast<uint32_t>(offset / size),
                          static_cast<uint64_t>(int64_t{step})};
  };
  std::array<uint64_t, batch_lines> masks;                       // NOLINT(*-member-init)
  std::array<uint16_t, batch_lines * line_bytes / size> offsets; // NOLINT(*-member-init)
  auto bytes = count * size;
  int64_t done = 0;
  while (auto lines = std::min((bytes - done) / line_bytes, batch_lines)) {
    compare_lines(now + done, base + done, lines, masks.data());
    auto listed = list_offsets<size>(masks, lines, offsets.data());
    if (found.size() + listed > most) {
      std::memcpy(base + done, now + done, bytes - done);
      return false;
    }
    auto first = found.size();
    found.resize(first + listed);
    auto* out = found.data() + first;
    for (size_t i = 0; i < listed; ++i)
      out[i] = change_at(done + offsets[i]);
    done += lines * line_bytes;
  }
  for (; done < bytes; done += size)
    if (auto change = change_at(done); change.step != 0)
      found.push_back(change);
  return true;
}

/// `std::bit_width`, read from a double's exponent. The one instruction for it that every x86
/// processor has is slow on AMD's.
int width_of(uint64_t number) {
  constexpr int significand_bits = 52;
  constexpr int exponent_bias = 1023;
  if (number >> significand_bits != 0)
    return static_cast<int>(std::bit_width(number));
  auto exact = static_cast<double>(static_cast<int64_t>(2 * number + 1));
  return static_cast<int>(std::bit_cast<uint64_t>(exact) >> significand_bits) - exponent_bias;
}

/// How a block writes numbers. One of at most `short_bits` bits takes that many, and a longer one
/// its bits but for the top one. Before them comes the length, in unary.
struct number_code {
  uint8_t short_bits = 0;
  uint8_t longest = 0; ///< The unary part of numbers of this many bits needs no end.

  int extra_bits(int width) const { return std::max(width - short_bits, 0); }
  int prefix_bits(int extra) const { return extra + (short_bits + extra < longest ? 1 : 0); }
  int payload_bits(int extra) const { return short_bits + std::max(extra - 1, 0); }

  /// The one that takes fewest bits, given how many numbers have each width.
  static number_code best_for(const std::array<uint32_t, 65>& widths) {
    uint8_t longest = widths.size() - 1;
    while (longest > 0 && widths[longest] == 0)
      --longest;
    std::pair<int64_t, uint8_t> best{INT64_MAX, 0};
    for (number_code code{0, longest}; code.short_bits <= longest; ++code.short_bits) {
      int64_t bits = 0;
      for (int width = 0; width <= longest; ++width) {
        auto extra = code.extra_bits(width);
        bits += int64_t{widths[width]} * (code.prefix_bits(extra) + code.payload_bits(extra));
      }
      best = std::min(best, {bits, code.short_bits});
    }
    return {best.second, longest};
  }
};

struct block_header {
  uint32_t count = 0;
  uint32_t first_position = 0;
  number_code gaps;
  number_code steps;
};

/// Writes to memory that has room for a word more than is written. Its functions are inlined so
/// that its members stay in registers.
struct bit_writer {
  /// At most 56 bits, with none set above them.
  [[gnu::always_inline]] void put(uint64_t value, int bits) {
    pending |= value << used;
    used += bits;
    std::memcpy(next, &pending, sizeof pending);
    next += used / 8;
    pending >>= used / 8 * 8;
    used %= 8;
  }

  [[gnu::always_inline]] void put_long(uint64_t value, int bits) {
    for (; bits > 0; bits -= 32, value >>= 32)
      put(value & ((uint64_t{1} << std::min(bits, 32)) - 1), std::min(bits, 32));
  }

  [[gnu::always_inline]] void put(number_code code, uint64_t number) {
    auto extra = code.extra_bits(width_of(number));
    auto prefix = code.prefix_bits(extra);
    auto payload = code.payload_bits(extra);
    if (prefix + payload <= 56)
      return put(((uint64_t{1} << extra) - 1) | (number & ((uint64_t{1} << payload) - 1)) << prefix,
                 prefix + payload);
    put_long(~uint64_t{0}, extra);
    put(0, prefix - extra);
    put_long(number, payload);
  }

  char* next = nullptr;
  uint64_t pending = 0;
  int used = 0;
};

/// Reads zeros beyond its end.
struct bit_reader {
  /// At least 56 bits.
  uint64_t peek() const {
    uint64_t word = 0;
    if (auto at = place / 8; at + sizeof word <= bytes.size())
      std::memcpy(&word, &bytes[at], sizeof word);
    else if (at < bytes.size())
      std::memcpy(&word, &bytes[at], bytes.size() - at);
    return word >> place % 8;
  }

  /// At most 56 bits.
  uint64_t take(int bits) {
    auto value = peek() & ((uint64_t{1} << bits) - 1);
    place += bits;
    return value;
  }

  [[gnu::always_inline]] uint64_t take(number_code code) {
    int most = code.longest - code.short_bits;
    if (most + code.longest <= 56) { // One word has all of it.
      auto word = peek();
      auto extra = std::min(std::countr_one(word), most);
      auto prefix = code.prefix_bits(extra);
      auto top = uint64_t{1} << code.payload_bits(extra);
      place += prefix + code.payload_bits(extra);
      return (word >> prefix & (top - 1)) | (extra > 0 ? top : 0);
    }
    int extra = 0;
    for (int ones = 32; ones == 32; extra += ones, place += ones)
      ones = std::min({std::countr_one(peek()), most - extra, 32});
    place += extra < most ? 1 : 0;
    auto payload = code.payload_bits(extra);
    auto number = take(std::min(payload, 32));
    if (payload > 32)
      number |= take(payload - 32) << 32;
    return extra > 0 ? number | uint64_t{1} << payload : number;
  }

  std::string_view bytes;
  size_t place = 0;
};

/// Steps of -1, 1, -2 and so on become 0, 1, 2 and so on.
uint64_t number_of_step(uint64_t step) {
  return (step << 1 ^ -(step >> 63)) - 1;
}

uint64_t step_of_number(uint64_t number) {
  return (number + 1) >> 1 ^ -((number + 1) & 1);
}

/// Takes the first block off the delta, and appends its changes.
template <class Element>
bool decode_block(std::string_view& delta, int64_t elements, change_list& changes) {
  block_header header;
  if (delta.size() < sizeof header)
    return false;
  std::memcpy(&header, delta.data(), sizeof header);
  for (auto code : {header.gaps, header.steps})
    if (code.short_bits > code.longest || code.longest > 64 || header.count > elements)
      return false;
  bit_reader in{delta.substr(sizeof header)};
  auto before = changes.positions.size();
  changes.positions.resize(before + header.count);
  changes.steps.resize(changes.positions.size() * sizeof(Element));
  auto* steps = changes.steps.data() + before * sizeof(Element);
  uint64_t next = header.first_position;
  for (auto& position : std::span{changes.positions}.subspan(before)) {
    next += in.take(header.gaps);
    if (next >= static_cast<uint64_t>(elements))
      return false;
    position = next++;
    auto step = static_cast<Element>(step_of_number(in.take(header.steps)));
    std::memcpy(std::exchange(steps, steps + sizeof step), &step, sizeof step);
  }
  auto bytes = (in.place + 7) / 8;
  if (bytes > in.bytes.size())
    return false;
  delta = in.bytes.substr(bytes);
  return true;
}

} // namespace

bool has_deltas(dtype type) {
  return std::has_single_bit(static_cast<uint64_t>(size_of(type)));
}

bool find_changes(const std::byte* now, std::byte* base, int64_t size, int64_t count, int64_t most,
                  std::vector<element_change>& found) {
  found.clear();
  return with_element_type(size, [&](auto element) {
    return find_changes_in<decltype(element)>(now, base, count, most, found);
  });
}

void encode_changes(std::span<const element_change> changes, std::string& delta) {
  if (changes.empty())
    return;
  std::array<uint32_t, 65> gap_widths{};
  std::array<uint32_t, 65> step_widths{};
  auto next = changes.front().position;
  for (auto [position, step] : changes) {
    ++gap_widths[width_of(position - std::exchange(next, position + 1))];
    ++step_widths[width_of(number_of_step(step))];
  }
  block_header header{static_cast<uint32_t>(changes.size()), changes.front().position,
                      number_code::best_for(gap_widths), number_code::best_for(step_widths)};
  delta.append(reinterpret_cast<const char*>(&header), sizeof header);
  auto start = delta.size();
  // The best codes take no more than those that write every number at the longest width.
  delta.resize(start + changes.size() * (header.gaps.longest + header.steps.longest) / 8 +
               2 * sizeof(uint64_t));
  bit_writer out{&delta[start]};
  next = header.first_position;
  for (auto [position, step] : changes) {
    out.put(header.gaps, position - std::exchange(next, position + 1));
    out.put(header.steps, number_of_step(step));
  }
  delta.resize(out.next - delta.data() + (out.used > 0 ? 1 : 0));
}

std::optional<change_list> decode_changes(std::string_view delta, const geometry& target) {
  change_list changes;
  while (!delta.empty())
    if (!with_element_type(size_of(target.type), [&](auto element) {
          return decode_block<decltype(element)>(delta, target.elements(), changes);
        }))
      return std::nullopt;
  return changes;
}

void apply_changes(const change_list& changes, const view& target) {
  const auto& layout = target.geometry;
  auto size = size_of(layout.type);
  std::vector<copy_loop> loops;
  for (size_t i = 0; i < layout.shape.size() && !layout.is_dense(); ++i)
    loops.push_back({layout.shape[i], 0, layout.strides[i] * size});
  with_element_type(size, [&, first = target.data(), rank = std::ssize(loops)](auto element) {
    using bits = std::make_unsigned_t<decltype(element)>;
    for (const auto* step = changes.steps.data(); int64_t position : changes.positions) {
      auto* own = first + (rank == 0 ? position * int64_t{sizeof element}
                                     : locate_run(loops.data(), rank, position).target);
      auto value = static_cast<bits>(load_element<bits>(own) + load_element<bits>(step));
      std::memcpy(own, &value, sizeof value);
      step += sizeof value;
    }
  });
}

} // namespace shardwire
