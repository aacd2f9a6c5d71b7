#include "engine/queue.h"

#include <algorithm>

namespace distopt {

bool Queue::holds(std::uint64_t key) const {
  const auto has_key = [&](const auto& request) { return request && request->key == key; };
  return pending_.contains(key) || std::ranges::any_of(ready_, has_key) ||
         std::ranges::any_of(fresh_, has_key);
}

void Queue::push(std::shared_ptr<Request> request) {
  fresh_.push_back(std::move(request));
  ++size_;
}

Request* Queue::next() const {
  if (!ready_.empty()) return ready_.front().get();
  if (pending_.empty()) return fresh_.empty() ? nullptr : fresh_.front().get();
  const auto older = fresh_.empty() ? pending_.begin() : pending_.find(fresh_.front()->key);
  return older == pending_.end() ? fresh_.front().get() : older->second.front().get();
}

void Queue::pop(const Request* next) {
  if (next) --size_;
  if (!ready_.empty()) {
    ready_.pop_front();
  } else if (!fresh_.empty() && fresh_.front().get() == next) {
    fresh_.pop_front();
  } else if (next) {
    take_pending(next->key);
  }
}

std::vector<std::uint64_t> Queue::make_pending(std::size_t count) {
  std::vector<std::uint64_t> keys;
  for (; keys.size() < count; fresh_.pop_front()) {
    keys.push_back(fresh_.front()->key);
    pending_[keys.back()].push_back(std::move(fresh_.front()));
  }
  return keys;
}

std::vector<std::uint64_t> Queue::pending_keys() const {
  std::vector<std::pair<Clock::time_point, std::uint64_t>> by_age;
  for (const auto& [key, uses] : pending_) {
    for (const auto& request : uses) by_age.emplace_back(request->submitted, key);
  }
  std::ranges::sort(by_age);
  std::vector<std::uint64_t> keys;
  for (const auto& entry : by_age) keys.push_back(entry.second);
  return keys;
}

std::size_t Queue::pending(std::uint64_t key) const {
  const auto found = pending_.find(key);
  return found == pending_.end() ? 0 : found->second.size();
}

void Queue::make_ready(std::uint64_t key, std::size_t uses) {
  while (uses--) ready_.push_back(take_pending(key));
}

std::shared_ptr<Request> Queue::take_pending(std::uint64_t key) {
  const auto found = pending_.find(key);
  if (found == pending_.end()) return nullptr;
  std::shared_ptr<Request> oldest = std::move(found->second.front());
  found->second.pop_front();
  if (found->second.empty()) pending_.erase(found);
  return oldest;
}

std::vector<std::shared_ptr<Request>> Queue::take(
    const std::function<bool(const Request&)>& chosen) {
  std::vector<std::shared_ptr<Request>> taken;
  const auto takes = [&](const std::shared_ptr<Request>& request) {
    return request && chosen(*request) && taken.emplace_back(request);
  };
  std::erase_if(ready_, takes);
  for (auto& entry : pending_) entry.second.remove_if(takes);
  std::erase_if(pending_, [](const auto& entry) { return entry.second.empty(); });
  std::erase_if(fresh_, takes);
  size_ -= taken.size();
  std::ranges::stable_sort(taken, {}, &Request::submitted);
  return taken;
}

}  // namespace distopt
