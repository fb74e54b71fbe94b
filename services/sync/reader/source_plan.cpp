#include "shardwire/services/sync/reader/source_plan.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/plan/quantise_plan.hpp"
#include "shardwire/transport/engine/transfer.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"
#include "shardwire/transport/shm/shm_channel.hpp"

namespace shardwire::sync {

source_plan::source_plan(std::shared_ptr<source> from, const catalog& wanted,
                         std::shared_ptr<const read_plan> plan, size_t index,
                         int64_t own_slot_bytes, std::shared_ptr<const quantised_offer> quantised)
    : from_(std::move(from)),
      about_(from_->about()),
      quantised_(std::move(quantised)),
      wanted_(&wanted),
      plan_(std::move(plan)),
      index_(index),
      slot_bytes_(std::min(own_slot_bytes, about_.slot_bytes)),
      packs_any_(!std::all_of(reads().begin(), reads().end(),
                              [this](const auto& read) { return is_direct(read); })) {
  if (quantised_)
    about_.contents = {quantised_, &quantised_->contents};
}

source_plan source_plan::restricted_to(const catalog& wanted,
                                       std::vector<planned_read> some) const {
  auto made = *this;
  made.wanted_ = &wanted;
  made.restriction_ = std::move(some);
  made.forget_programs();
  return made;
}

source_plan source_plan::of_boxes(std::span<const box_read> boxes) const {
  auto plan = std::make_shared<read_plan>();
  auto& some = plan->by_source.emplace_back();
  auto shortest_run = shortest_direct_run(about_.where.transport, about_.mappable);
  for (const auto& [source_entry, target_entry, region] : boxes) {
    some.push_back({source_entry, target_entry, static_cast<uint32_t>(plan->forms.size())});
    plan->forms.push_back(make_read_form(
        about_.contents->forms[about_.contents->entries[source_entry].form].memory_of(region),
        wanted_->forms[wanted_->entries[target_entry].form].memory_of(region), region.offset,
        shortest_run));
  }
  auto made = *this;
  made.plan_ = std::move(plan);
  made.index_ = 0;
  made.restriction_.reset();
  made.forget_programs();
  made.packs_any_ =
      !std::ranges::all_of(made.reads(), [&](const auto& read) { return made.is_direct(read); });
  return made;
}

bool source_plan::is_current() const {
  const auto& said = from_->about();
  return from_->is_ready() && said.id == about_.id && said.catalog_id == about_.catalog_id &&
         said.where.transport == about_.where.transport;
}

uint32_t source_plan::source_buffer(const planned_read& read) const {
  return about_.contents->entries[read.source_entry].buffer;
}

uint32_t source_plan::published_buffer(const planned_read& read) const {
  return quantised_ ? quantised_->origin_of(source_buffer(read)) : source_buffer(read);
}

uint32_t source_plan::target_buffer(const planned_read& read) const {
  return wanted_->entries[read.target_entry].buffer;
}

bool source_plan::is_direct(const planned_read& read) const {
  if (about_.is_in_files && about_.where.transport != "local")
    return false;
  const auto& form = plan_->forms[read.form];
  return form.why == pack_reason::none ||
         is_cast_by_reader(form.from, form.to, about_.where.transport, about_.mappable);
}

bool source_plan::can_cast_from_mapping(const buffer_descriptor& buffer, const view& target) const {
  if (target.device == device{})
    return is_mappable(buffer);
  return buffer.is_on_gpu() && buffer.route(shm_name) != nullptr && from_->may_map_gpu_memory();
}

bool source_plan::casts_directly() const {
  return std::any_of(reads().begin(), reads().end(), [this](const planned_read& read) {
    return plan_->forms[read.form].why == pack_reason::cast && is_direct(read);
  });
}

void source_plan::mark_readers_of(const buffer_mask& of_source, bool value,
                                  buffer_mask& targets) const {
  for (const auto& read : reads())
    if (auto buffer = published_buffer(read);
        (buffer < of_source.size() && of_source[buffer]) == value)
      targets[target_buffer(read)] = true;
}

void source_plan::mark_readers_from_item(uint32_t first, buffer_mask& targets) const {
  for (const auto& read : reads())
    if (quantised_->item_of(source_buffer(read)) >= first)
      targets[target_buffer(read)] = true;
}

bool source_plan::reads_any(const buffer_mask& needed) const {
  return std::any_of(reads().begin(), reads().end(),
                     [&](const planned_read& read) { return needed[target_buffer(read)]; });
}

std::shared_ptr<const prepared_reads> source_plan::find(uint64_t source_memory,
                                                        const buffer_set& target,
                                                        const buffer_mask& needed) {
  auto found = std::find_if(programs_.begin(), programs_.end(), [&](const auto& one) {
    return one->source_memory == source_memory && one->target_memory == target.id &&
           one->needed == needed;
  });
  if (found == programs_.end())
    return nullptr;
  programs_.splice(programs_.begin(), programs_, found);
  return programs_.front();
}

std::vector<uint32_t> source_plan::source_buffers() const {
  std::vector<uint32_t> buffers;
  buffers.reserve(reads().size());
  for (const auto& read : reads())
    buffers.push_back(published_buffer(read));
  return buffers;
}

std::vector<uint32_t> source_plan::unknown_buffers(const buffer_mask& needed,
                                                   const source::handle_map& known) const {
  std::vector<uint32_t> buffers;
  for (const auto& read : reads())
    if (needed[target_buffer(read)] && is_direct(read) && !known.contains(source_buffer(read)))
      buffers.push_back(source_buffer(read));
  std::sort(buffers.begin(), buffers.end());
  buffers.erase(std::unique(buffers.begin(), buffers.end()), buffers.end());
  return buffers;
}

expected<std::shared_ptr<const prepared_reads>> source_plan::build(
    uint64_t source_memory, const buffer_set& target, const buffer_mask& needed,
    const source::handle_map& remotes) {
  program_builder builder{slot_bytes_};
  program_builder gpu_casts{slot_bytes_};
  for (const auto& read : reads()) {
    if (!needed[target_buffer(read)])
      continue;
    auto [from, to] = plan_->memory_of(read, *about_.contents, *wanted_);
    auto local = target.part(target_buffer(read), std::move(to));
    const auto* whole = is_direct(read) ? &remotes.at(source_buffer(read)) : nullptr;
    bool is_cast = from.type != local.geometry.type;
    if (whole == nullptr || (is_cast && !can_cast_from_mapping(whole->descriptor(), local))) {
      builder.pack(source_buffer(read), from, local);
      continue;
    }
    from.offset += whole->geometry().offset;
    SHARDWIRE_TRY(remote, whole->with(std::move(from)));
    auto& chosen = is_cast && local.device != device{} ? gpu_casts : builder;
    chosen.read(std::move(remote), std::move(local));
  }
  SHARDWIRE_TRY(built, builder.finish());
  SHARDWIRE_TRY(casts, gpu_casts.finish());
  auto program = std::make_shared<prepared_reads>(
      prepared_reads{source_memory, target.id, needed, std::move(built), std::move(casts)});
  size_t most_programs = 8 * (quantised_ ? quantised_share::most_batches : 1);
  programs_.push_front(program);
  programs_.resize(std::min(programs_.size(), most_programs));
  return program;
}

} // namespace shardwire::sync
