// Calls MPI without its headers, so that one binary serves every implementation.
#include <dlfcn.h>

#include <mutex>

#include "errors.h"
#include "transport/network.h"

namespace distopt {
namespace {

// No call blocks, so one lock over all of them is enough for MPI_THREAD_SERIALIZED.
std::mutex mpi_mutex;

// Larger than any implementation's MPI_Status and MPI_MAX_ERROR_STRING.
struct alignas(8) Status {
  std::byte opaque[128];
};
constexpr std::size_t kErrorTextBytes = 8192;

void* find_function(const MpiHandles& handles, const std::string& name) {
  void* module = dlopen(handles.module_path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!module) throw Error("mpi4py's module " + handles.module_path + " is not loaded");
  if (void* function = dlsym(module, name.c_str())) return function;
  throw Error("the MPI library has no " + name +
              "; use an mpi4py that is linked to a shared MPI library");
}

template <class Handle>
class MpiNetwork final : public Network {
 public:
  explicit MpiNetwork(const MpiHandles& handles)
      : communicator_(static_cast<Handle>(handles.communicator)),
        byte_(static_cast<Handle>(handles.byte_type)),
        any_source_(handles.any_source) {
    const auto resolve = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(find_function(handles, name));
    };
    resolve(isend_, "MPI_Isend");
    resolve(irecv_, "MPI_Irecv");
    resolve(test_, "MPI_Test");
    resolve(cancel_, "MPI_Cancel");
    resolve(wait_, "MPI_Wait");
    resolve(finalized_, "MPI_Finalized");
    resolve(finalize_, "MPI_Finalize");
    resolve(abort_, "MPI_Abort");
    resolve(error_string_, "MPI_Error_string");
  }

  Ticket send(const void* data, std::size_t bytes, int peer, int tag) override {
    Handle request;
    call(isend_, data, static_cast<int>(bytes), byte_, peer, tag, communicator_, &request);
    return request;
  }

  Ticket receive(void* data, std::size_t bytes, int peer, int tag) override {
    Handle request;
    const int source = peer == kAnyone ? any_source_ : peer;
    call(irecv_, data, static_cast<int>(bytes), byte_, source, tag, communicator_, &request);
    return request;
  }

  bool finished(Ticket ticket) override {
    Handle request = static_cast<Handle>(ticket);
    Status status;
    int done = 0;
    call(test_, &request, &done, &status);
    return done != 0;
  }

  void cancel_receive(Ticket ticket) override {
    Handle request = static_cast<Handle>(ticket);
    Status status;
    call(cancel_, &request);
    call(wait_, &request, &status);  // returns at once for a cancelled request
  }

  void finish(bool) override {
    int is_over = 0;
    finalized_(&is_over);
    if (!is_over) finalize_();
  }

  void abort(int status) override { abort_(communicator_, status); }

 private:
  template <class Function, class... Args>
  void call(Function function, Args... args) {
    const std::lock_guard lock(mpi_mutex);
    if (const int code = function(args...)) {
      char text[kErrorTextBytes] = {};
      int length = 0;
      error_string_(code, text, &length);
      throw Error(std::string("MPI failed, probably because a rank or a link is down: ") + text);
    }
  }

  Handle communicator_;
  Handle byte_;
  int any_source_;
  int (*isend_)(const void*, int, Handle, int, int, Handle, Handle*);
  int (*irecv_)(void*, int, Handle, int, int, Handle, Handle*);
  int (*test_)(Handle*, int*, Status*);
  int (*cancel_)(Handle*);
  int (*wait_)(Handle*, Status*);
  int (*finalized_)(int*);
  int (*finalize_)();
  int (*abort_)(Handle, int);
  int (*error_string_)(int, char*, int*);
};

}  // namespace

std::shared_ptr<Network> make_mpi_network(const MpiHandles& handles) {
  if (handles.handle_bytes == 4) return std::make_shared<MpiNetwork<std::uint32_t>>(handles);
  return std::make_shared<MpiNetwork<std::uintptr_t>>(handles);
}

}  // namespace distopt
