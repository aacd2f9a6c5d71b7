// Lets other Python threads run.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace distopt::python {

// Python ends a daemon thread that asks for the GIL during its exit, by unwinding the stack. In
// nanobind's own guard that aborts the process, so here the thread sleeps until the end instead.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace distopt::python
