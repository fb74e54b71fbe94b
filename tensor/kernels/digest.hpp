#pragma once

// A digest that does not depend on how a tensor is sharded or laid out in memory. It is a wrapping
// 64-bit sum with one term for each element, keyed by the element's position in the whole tensor.
// So the digests of any two sets of boxes that cover a tensor can be compared, whatever their
// shapes and strides. digest_terms.hpp has the arithmetic.
//
// One changed element always changes the digest. Several changes go unnoticed only if their terms
// cancel. For changes to two 32-bit words, or within one block of 4 KiB, the chance of that is
// about one in two billion or less. The keys are fixed, so a digest guards against mistakes and not
// against an attacker.
//
// A sampled digest reads only some short runs of a part. Their places depend on the part's shape,
// so sampled digests can be compared only for equal boxes, and do not add up. One detects a change
// to a whole tensor, such as an optimizer step, but seldom a change to one element.

#include <span>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// Digests of disjoint parts add up, wrapping, to the digest of their union. It covers positions
/// and bits, but not the tensor's name, shape or dtype.
using digest = uint64_t;

struct digest_part {
  view memory;       ///< In any strides and any dtype, on the host or on a GPU.
  int64_t first = 0; ///< The position of its first element in the row-major whole tensor.
  dims steps;        ///< How far the position moves along each dimension of `memory`.
  /// The elements count as if `convert` had cast them to this first.
  dtype type = dtype::u8;
  /// 0 takes every element. Otherwise the row-major order of the part's shape is cut into this many
  /// equal stretches, and one run of up to 64 bytes of `type` is taken from each, at a place that
  /// depends on the seed. From 2 on, the first run and the last are at the part's two ends. If the
  /// runs would cover the part, this gives the full digest.
  int64_t samples = 0;

  /// `memory` is the box that begins at `offset` in a tensor of `global_shape`. `type` is the
  /// memory's own.
  static digest_part of(view memory, const dims& global_shape, const dims& offset);
};

/// Refuses a part that is malformed, or whose cast `check_cast` refuses. The functions below take
/// only parts that pass, and run on the calling thread.
expected<void> check_digest_part(const digest_part& part);

/// For host memory. `seed` has no effect on a full digest.
digest digest_of(const digest_part& part, uint64_t seed = 0);

/// Adds each part's digest to its entry of `sums`, and skips parts on GPUs. It is faster than a
/// call for each, since it fetches the samples of several parts at once.
void add_digests(std::span<const digest_part> parts, uint64_t seed, std::span<digest> sums);

/// One of `slices` about equal shares of `digest_of`, which add up to it. `slices` is a power of 2.
digest digest_of_slice(const digest_part& part, uint64_t seed, int64_t slice, int64_t slices);

/// Roughly how long a part takes on the host, as the contiguous bytes that would take as long.
int64_t digest_cost(const digest_part& part);

} // namespace shardwire
