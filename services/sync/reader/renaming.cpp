#include "shardwire/services/sync/reader/renaming.hpp"

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/limits.hpp"

namespace shardwire::sync {
namespace {

std::string as_dropped(const std::string& name) {
  return name + std::string{renaming::dropped_glob}.substr(1);
}

expected<catalog::name_list> new_names_for(const renamer& rename, const catalog::name_list& names) {
  expected<std::vector<std::optional<std::string>>> given;
  try {
    given = rename(names);
  } catch (const std::exception& problem) {
    return fail(errc::actor, "rename threw: {}", problem.what());
  } catch (...) {
    return fail(errc::actor, "rename threw");
  }
  SHARDWIRE_CHECK(given);
  if (given->size() != names.size())
    return fail(errc::invalid_argument, "rename gave {} results for {} names; give one for each",
                given->size(), names.size());
  catalog::name_list made;
  made.reserve(names.size());
  std::unordered_map<std::string_view, size_t> users;
  for (size_t i = 0; i < names.size(); ++i) {
    const auto& name = (*given)[i];
    if (name)
      SHARDWIRE_CHECK(check_name(*name));
    made.push_back(name ? *name : as_dropped(names[i]));
    if (auto [first, is_new] = users.try_emplace(made.back(), i); !is_new)
      return fail_tensor(errc::plan, made.back(),
                         "rename gives this name to both '{}' and '{}'; give each its own, or "
                         "drop one",
                         names[first->second], names[i]);
  }
  return made;
}

} // namespace

expected<std::shared_ptr<const renaming::table>> renaming::make_table(const renamer& rename,
                                                                      const catalog_list& offers) {
  auto made = std::make_shared<table>();
  catalog::name_list names;
  for (auto& one : tensors_in(offers))
    names.push_back(std::move(one.name));
  std::ranges::sort(names);
  SHARDWIRE_TRY(new_names, new_names_for(rename, names));
  for (const auto& one : offers) {
    auto& after = made->lists[one->names];
    if (after)
      continue;
    auto list = std::make_shared<catalog::name_list>();
    list->reserve(one->names->size());
    for (const auto& name : *one->names) {
      // A name of which no source has an element is not offered.
      auto found = std::ranges::lower_bound(names, name);
      list->push_back(found != names.end() && *found == name ? new_names[found - names.begin()]
                                                             : as_dropped(name));
    }
    after = std::move(list);
  }
  made->signature = fingerprint(encode(new_names));
  return made;
}

expected<bool> renaming::advance(const catalog_list& offers) {
  if (is_running())
    return false;
  auto ended = std::exchange(running_, {});
  if (offers == offers_ && ended) {
    SHARDWIRE_TRY(made, ended->get());
    table_ = made;
  }
  if (offers == offers_ && table_)
    return true;
  offers_ = offers;
  table_.reset();
  promise<std::shared_ptr<const table>> done;
  thread_.post([rename = rename_, offers, done] {
    detail::forbid_waiting_on_this_thread();
    done.set(make_table(*rename, offers));
  });
  running_ = done.get_future();
  running_->on_done(
      [home = executor::current()->share(), next = finished_](const auto&) { home->post(next); });
  return false;
}

std::shared_ptr<const catalog> renaming::renamed(const catalog& offered) const {
  auto made = std::make_shared<catalog>(offered);
  made->names = table_->lists.at(offered.names);
  return made;
}

error renaming::explain(error failure) const {
  for (const auto& [before, after] : table_->lists)
    if (auto found = std::ranges::find(*after, failure.tensor); found != after->end()) {
      if (const auto& original = (*before)[found - after->begin()]; original != failure.tensor)
        failure.cause += fmt::format(" (the sources call it '{}')", original);
      break;
    }
  return failure;
}

} // namespace shardwire::sync
