#pragma once

// The arithmetic of digests, which the CPU's kernels and the GPU's share.
//
// For elements of 1, 2 and 4 bytes, the whole tensor is read as little-endian words of 32 bits, and
// each word is multiplied by an odd pseudo-random key. This is multilinear hashing. The product is
// linear in the word, so each element has a term of its own even where a shard ends inside a word,
// and one kernel serves all three sizes. An odd key can be inverted, so any change within one word
// changes the sum.
//
// A word's key is the product of one for its block and one for its place in the block. That leaves
// one multiplication for each word, by a number from a small table.

#include <cstdint>

#include "shardwire/tensor/kernels/copy_loop.hpp"

namespace shardwire {

inline constexpr int64_t digest_block_bytes = 4096;
inline constexpr int64_t digest_sample_bytes = 64;

/// The golden ratio's fraction. It is also part of every term, so that elements of 0 count.
inline constexpr uint64_t digest_increment = 0x9E37'79B9'7F4A'7C15;

/// SplitMix64's finaliser: a bijection in which every bit of the result depends on every bit.
constexpr uint64_t mix_bits(uint64_t value) {
  value = (value ^ value >> 30) * 0xBF58'476D'1CE4'E5B9;
  value = (value ^ value >> 27) * 0x94D0'49BB'1331'11EB;
  return value ^ value >> 31;
}

constexpr uint64_t random_at(uint64_t index) {
  return mix_bits((index + 1) * digest_increment);
}

/// `place` is a byte's offset in the whole tensor.
constexpr uint64_t block_key(uint64_t place) {
  return random_at(place / digest_block_bytes) | 1;
}

/// It differs for every word of a block. In 32 bits, since GPUs compute it and have no table.
constexpr uint32_t word_key(uint64_t place) {
  auto value = (static_cast<uint32_t>(place % digest_block_bytes / 4) + 1) * 0x9E37'79B9U;
  value = (value ^ value >> 16) * 0x85EB'CA6BU;
  value = (value ^ value >> 13) * 0xC2B2'AE35U;
  return (value ^ value >> 16) | 1;
}

/// Whether no element of this size lies in two words.
constexpr bool fits_in_words(int64_t size) {
  return size == 1 || size == 2 || size == 4;
}

/// What one element of `size` bytes adds to a digest. For one position, no two values give the
/// same. Elements of 3 and 8 bytes are mixed whole, since changes to two words could cancel.
constexpr uint64_t digest_term(int64_t size, uint64_t position, uint64_t bits) {
  if (!fits_in_words(size))
    return mix_bits(bits ^ (position + 1) * digest_increment);
  auto place = position * size;
  return block_key(place) * word_key(place) * (bits << place % 4 * 8) + digest_increment;
}

/// Which elements a sampled digest takes. The part's row-major order is cut into runs, and those
/// are shared out among the stretches.
struct sample_grid {
  int64_t samples = 0; ///< 0 if they would cover the part.
  int64_t elements = 0;
  int64_t run = 0;     ///< Its elements. The part's last run may have fewer.
  int64_t stretch = 0; ///< Its runs.
  int64_t longer = 0;  ///< How many stretches, from the first, have one run more.

  static constexpr sample_grid of(int64_t samples, int64_t elements, int64_t size) {
    if (samples <= 0 || elements == 0)
      return {0, elements};
    auto run = digest_sample_bytes / size;
    auto runs = (elements - 1) / run + 1;
    if (samples >= runs)
      return {0, elements};
    return {samples, elements, run, runs / samples, runs % samples};
  }

  /// The row-major index of a sample's first element.
  constexpr int64_t start(int64_t sample, uint64_t seed) const {
    auto first = sample * stretch + (sample < longer ? sample : longer);
    uint64_t choices = stretch + (sample < longer ? 1 : 0);
    if (samples >= 2 && sample == 0)
      return 0;
    if (samples >= 2 && sample == samples - 1)
      return (first + static_cast<int64_t>(choices) - 1) * run;
    return (first + static_cast<int64_t>(random_at(mix_bits(seed) + sample) % choices)) * run;
  }
};

/// As offsets from the first element.
struct element_place {
  int64_t bytes = 0;
  int64_t position = 0;
  int64_t column = 0; ///< Its index in the innermost loop.
};

/// For the loops of a `digest_loops`. It saves the outermost one's division, which is most often
/// the only one.
constexpr element_place locate_element(const copy_loop* loops, int64_t depth, int64_t index) {
  element_place found;
  for (auto level = depth; level-- > 0;) {
    auto rest = level == 0 ? 0 : index / loops[level].count;
    auto own = index - rest * loops[level].count;
    found.bytes += own * loops[level].source_stride;
    found.position += own * loops[level].target_stride;
    found.column = level == depth - 1 ? own : found.column;
    index = rest;
  }
  return found;
}

} // namespace shardwire
