// Collectives that a compiled graph makes by itself, on the framework's threads and without Python.
//
// A graph passes a collective's tensors, and one more tensor of bytes that describes the rest: the
// "call". It names ranks and no engine, so a graph outlives shutdown() and init().
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "engine/request.h"

namespace distopt::graphs {

// distopt/traced/graph_calls.py explains the fields.
struct Call {
  std::shared_ptr<Request> request;
  std::string members;
  bool counts_active = false;
  bool is_question = false;
  bool is_checked = false;  // it carries the replica's check
  std::optional<int> weighted;
  bool is_routine = false;
};

// Its request still lacks its tensors.
Call read_call(std::span<const std::byte> bytes);

// Gives the operands that the replica's check reads, by index. The first describes the others, of
// which most updates need few.
using Watched = std::function<Tensor(int)>;

// Runs the call in the current world, and returns this process's position among the members.
int run(const Call& call, const Watched& watched = {});

// TensorFlow and XLA number their status codes alike.
struct Failure {
  int code;
  std::string message;  // begins with the name of the class that Python would have raised
};

// Call this in a catch block.
Failure current_failure();

// Both need TensorFlow to be loaded. The second returns false if its XLA takes no handlers.
void register_tensorflow_ops();
bool register_handler_with_tensorflow(const std::string& target);

// Null if TensorFlow lacks the symbol.
void* find_in_tensorflow(const char* symbol);

void* xla_handler();

}  // namespace distopt::graphs
