#include "shardwire/cli/reshard/representatives.hpp"

#include <cmath>
#include <numeric>

#include "shardwire/base/fail.hpp"
#include "shardwire/cli/reshard/rank_protocol.hpp"
#include "shardwire/tensor/local_tensors.hpp"

namespace shardwire {
namespace {

using cluster = std::vector<size_t>;

/// Tensors that share memory on either side stay together.
expected<std::vector<cluster>> find_clusters(const checkpoint& model, const layout_pair& layouts) {
  std::vector<size_t> parents(model.tensors.size());
  std::iota(parents.begin(), parents.end(), 0);
  auto root = [&](size_t i) {
    while (parents[i] != i)
      i = parents[i] = parents[parents[i]];
    return i;
  };
  for (const auto* where : {&layouts.from, &layouts.to}) {
    SHARDWIRE_TRY(groups, group_tensors(model, *where));
    for (const auto& group : groups)
      for (auto member : group.members)
        parents[root(member)] = root(group.members.front());
  }
  std::vector<cluster> clusters(parents.size());
  for (size_t i = 0; i < parents.size(); ++i)
    clusters[root(i)].push_back(i);
  std::erase(clusters, cluster{});
  return clusters;
}

/// Equal for clusters that differ only in their names, unless a tie refers to one of those.
std::string signature_of(const checkpoint& model, const layout_pair& layouts,
                         const cluster& members) {
  wire_writer writer;
  for (const auto* where : {&layouts.from, &layouts.to}) {
    std::map<std::string, uint64_t> numbers;
    for (auto i : members) {
      const auto& tensor = model.tensors[i];
      auto how = where->mapping_of(i);
      auto own_name = how.into.empty() ? tensor.name : std::exchange(how.into, {});
      writer(tensor.type, tensor.shape, where->tensors[i], how,
             numbers.try_emplace(own_name, numbers.size()).first->second);
      for (const auto& tie : where->ties)
        if (tie.name == tensor.name || tie.to == own_name)
          writer(tensor.name);
    }
  }
  return std::move(writer.bytes);
}

layout restricted(const layout& whole, const dims& counts) {
  layout part{whole.mesh, {}, {}, whole.ties};
  for (size_t i = 0; i < counts.size(); ++i)
    if (counts[i] > 0) {
      part.tensors.push_back(whole.tensors[i]);
      part.mappings.push_back(whole.mapping_of(i));
    }
  return part;
}

} // namespace

expected<representatives> choose_representatives(const checkpoint& model,
                                                 const layout_pair& layouts, double fraction) {
  SHARDWIRE_TRY(clusters, find_clusters(model, layouts));
  std::map<std::string, std::vector<const cluster*>> alike;
  for (const auto& one : clusters)
    alike[signature_of(model, layouts, one)].push_back(&one);
  dims counts(model.tensors.size());
  for (const auto& [signature, found] : alike) {
    auto kept = std::clamp<size_t>(std::lround(fraction * static_cast<double>(found.size())), 1,
                                   found.size());
    for (size_t i = 0; i < found.size(); ++i)
      for (auto member : *found[i % kept])
        ++counts[member];
  }
  representatives result{{}, {restricted(layouts.from, counts), restricted(layouts.to, counts)}};
  for (size_t i = 0; i < counts.size(); ++i)
    if (counts[i] > 0) {
      result.model.tensors.push_back(model.tensors[i]);
      result.counts.push_back(counts[i]);
    }
  return result;
}

} // namespace shardwire
