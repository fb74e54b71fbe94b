#include "shardwire/cli/reshard/reshard_request.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/quantised/quantised_checkpoint.hpp"

namespace shardwire {

expected<checkpoint> reshard_request::result_of(const checkpoint& opened) const {
  if (quantize.empty())
    return opened;
  SHARDWIRE_TRY(format, parse_quant_format(quantize));
  return quantised_checkpoint(opened, format);
}

expected<layout_pair> reshard_request::resolve(const checkpoint& opened,
                                               const checkpoint& result) const {
  auto counts =
      heads.empty() ? std::nullopt : std::optional{head_counts{heads.front(), heads.back()}};
  SHARDWIRE_TRY(sources, layout::resolve_storage(from, opened, counts));
  SHARDWIRE_TRY(destinations, layout::resolve(to, result, counts));
  for (size_t i = 0; i < opened.tensors.size(); ++i)
    if (const auto& tensor = opened.tensors[i];
        sources.mapping_of(i).type.value_or(tensor.type) != tensor.type)
      return fail_tensor(errc::invalid_argument, tensor.name,
                         "--from cannot change its dtype, because sources hold it as the file "
                         "does; remove \"dtype\" from layout {}",
                         from);
  if (!type.empty()) {
    SHARDWIRE_TRY(wanted, parse_dtype(type));
    SHARDWIRE_CHECK(destinations.narrow(result, wanted));
  }
  return layout_pair{std::move(sources), std::move(destinations)};
}

} // namespace shardwire
