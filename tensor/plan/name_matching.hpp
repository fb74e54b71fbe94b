#pragma once

#include <optional>

#include "shardwire/tensor/plan/offer_index.hpp"

namespace shardwire {

/// The tensor to read for each wanted name. Of names that share their memory only the first gets
/// one. With `ignore`, an offered name that is neither wanted nor matched by it is an error.
expected<std::vector<uint32_t>> match_names(const offer_index& offers, const catalog& wanted,
                                            const std::optional<std::vector<std::string>>& ignore);

} // namespace shardwire
