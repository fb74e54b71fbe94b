#include "shardwire/tensor/model_family.hpp"

#include <algorithm>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/layout_rules.hpp"
#include "shardwire/tensor/text.hpp"

namespace shardwire {
namespace {

constexpr std::string_view family_files =
#include "families.inc"
    ;

expected<void> add_rules(const json& file, const json& all_files, model_family& family) {
  for (const auto& entry : file.at("tensors")) {
    SHARDWIRE_CHECK(check_keys(entry, {"match", "tp", "ep", "heads"}));
    auto ep_entry = entry.value("ep", json("replicate"));
    bool one_expert = ep_entry == "by_expert_number";
    SHARDWIRE_TRY(tp, parse_placement(entry.value("tp", json("replicate"))));
    SHARDWIRE_TRY(ep, one_expert ? placement::replicate() : parse_placement(ep_entry));
    for (const auto& match : entry.at("match"))
      family.rules.push_back({match, tp, ep, entry.value("heads", ""), one_expert});
  }
  for (const auto& [kind, keys] : member(file, "heads").items())
    family.head_counts.emplace(kind, keys);
  for (const auto& other : all_files)
    if (other.at("name") == member(file, "extends"))
      return add_rules(other, all_files, family);
  return {};
}

bool has_signature(const checkpoint& model, const std::vector<std::string>& globs) {
  return std::all_of(globs.begin(), globs.end(), [&](const std::string& glob) {
    return std::any_of(model.tensors.begin(), model.tensors.end(),
                       [&](const auto& tensor) { return glob_matches(glob, tensor.name); });
  });
}

} // namespace

expected<model_family> model_family::recognise(const checkpoint& model) {
  SHARDWIRE_TRY(files, parse_json(family_files));
  // A family that extends another also has that one's signature, so it is tried first.
  std::stable_partition(files.begin(), files.end(),
                        [](const json& file) { return file.contains("extends"); });
  std::string known;
  for (const auto& file : files) {
    model_family family{file.at("name"), file.at("recognise")};
    if (std::any_of(family.signatures.begin(), family.signatures.end(),
                    [&](const auto& globs) { return has_signature(model, globs); })) {
      SHARDWIRE_CHECK(add_rules(file, files, family));
      return family;
    }
    known += (known.empty() ? "" : ", ") + family.name;
  }
  return fail(errc::invalid_argument,
              "tp and ep need a known model family ({}), and these tensors' names fit none; "
              "give a layout file instead",
              known);
}

const model_family::rule& model_family::rule_for(const std::string& tensor) const {
  static const rule replicated;
  auto first = std::find_if(rules.begin(), rules.end(),
                            [&](const rule& one) { return glob_matches(one.match, tensor); });
  return first == rules.end() ? replicated : *first;
}

} // namespace shardwire
