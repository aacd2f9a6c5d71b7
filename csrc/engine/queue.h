// A rank's requests that have yet to run.
//
// A request is fresh until ranks next negotiate. It is then either ready, in an order that all
// share, or pending under its key because some rank lacks it. Only a fresh request can make a
// pending one ready, so a negotiation costs no more than what is new.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/request.h"

namespace distopt {

class Queue {
 public:
  std::size_t size() const { return size_; }
  std::size_t fresh() const { return fresh_.size(); }
  bool holds(std::uint64_t key) const;

  void push(std::shared_ptr<Request> request);

  // The request for the next header, which is the oldest of its key. Null if there is none, or if
  // this rank has joined and lacks the others' next request.
  Request* next() const;
  void pop(const Request* next);

  // Makes the oldest fresh requests pending, and returns their keys.
  std::vector<std::uint64_t> make_pending(std::size_t count);
  std::vector<std::uint64_t> pending_keys() const;  // one for each request, oldest first
  std::size_t pending(std::uint64_t key) const;

  // Where fewer than `uses` are pending, this rank has joined, and adds the identity to the rest.
  void make_ready(std::uint64_t key, std::size_t uses);

  // Removes the chosen requests, and returns them oldest first.
  std::vector<std::shared_ptr<Request>> take(const std::function<bool(const Request&)>& chosen);

 private:
  std::shared_ptr<Request> take_pending(std::uint64_t key);

  std::deque<std::shared_ptr<Request>> fresh_, ready_;
  std::unordered_map<std::uint64_t, std::list<std::shared_ptr<Request>>> pending_;
  std::size_t size_ = 0;
};

}  // namespace distopt
