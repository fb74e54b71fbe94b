#include "mailbox.hpp"

#include <sys/eventfd.h>

#include <future>

#include "shardwire/base/fail.hpp"

namespace shardwire::python {

expected<std::shared_ptr<mailbox>> mailbox::open() {
  auto made = std::make_shared<mailbox>();
  made->bell_ = unique_fd{::eventfd(0, EFD_CLOEXEC)};
  if (!made->bell_)
    return fail(errc::limit, "cannot make an eventfd: {}; raise `ulimit -n`", errno_text(errno));
  return made;
}

void mailbox::tell(json value) {
  post({{std::move(value)}});
}

future<json> mailbox::ask(message asked, std::shared_ptr<mailbox> attached) {
  promise<json> answer;
  post({std::move(asked), answer, std::move(attached)});
  return answer.get_future();
}

expected<json> mailbox::ask_and_wait(json value, duration timeout) {
  auto answer = std::make_shared<std::promise<expected<json>>>();
  auto arrival = answer->get_future();
  ask({std::move(value)}).on_done([answer](const auto& said) { answer->set_value(said); });
  if (arrival.wait_for(timeout) != std::future_status::ready)
    return fail(errc::deadline, "it gave no answer within {:g} s; make it quicker",
                std::chrono::duration<double>{timeout}.count());
  return arrival.get();
}

void mailbox::post(request next) {
  std::unique_lock lock{mutex_};
  if (is_closed_) {
    lock.unlock();
    if (next.answer)
      next.answer->set(unexpected{reason_});
    return;
  }
  if (next.answer) {
    if (unanswered_.size() >= next_sweep_) {
      unanswered_.remove_if(std::mem_fn(&future<json>::done));
      next_sweep_ = 2 * unanswered_.size();
    }
    unanswered_.push_back(next.answer->get_future());
  }
  waiting_.push_back(std::move(next));
  bool was_empty = waiting_.size() == 1;
  lock.unlock();
  if (!was_empty)
    return;
  ::eventfd_write(fd(), 1);
  has_requests_ = true;
}

bool mailbox::wait() {
  poller_.poll([this] { return has_requests_.load(); });
  if (eventfd_t count = 0; ::eventfd_read(fd(), &count) != 0 && errno == EINTR)
    return false;
  has_requests_ = false;
  poller_.note_work();
  return true;
}

std::vector<request> mailbox::take() {
  std::lock_guard lock{mutex_};
  return std::exchange(waiting_, {});
}

void mailbox::close(const error& reason) {
  std::unique_lock lock{mutex_};
  if (!is_closed_)
    reason_ = reason;
  is_closed_ = true;
  auto dropped = std::exchange(waiting_, {});
  auto unanswered = std::exchange(unanswered_, {});
  lock.unlock();
  for (const auto& one : unanswered)
    one.cancel(reason_);
  ::eventfd_write(fd(), 1);
}

std::shared_ptr<mailbox> closing_with_last_copy(const std::shared_ptr<mailbox>& box) {
  return {box.get(), [box](mailbox*) { box->close(); }};
}

} // namespace shardwire::python
