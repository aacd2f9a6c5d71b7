#include "transport/zeromq_library.h"

#include <dlfcn.h>

#include <cerrno>

#include "errors.h"

namespace distopt::zeromq {

Library::Library(const std::string& module_path) {
  void* module = dlopen(module_path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  const auto resolve = [&]<class Function>(Function& function, const std::string& name) {
    function = reinterpret_cast<Function>(module ? dlsym(module, name.c_str()) : nullptr);
    if (function) return;
    throw Error("this pyzmq does not share its " + name +
                ". Install one of its wheels: pip install --force-reinstall pyzmq");
  };
#define RESOLVE(name) resolve(name, "zmq_" #name)
  RESOLVE(ctx_new), RESOLVE(ctx_term), RESOLVE(socket), RESOLVE(close), RESOLVE(strerror);
  RESOLVE(setsockopt), RESOLVE(getsockopt), RESOLVE(bind), RESOLVE(connect);
  RESOLVE(socket_monitor), RESOLVE(poll), RESOLVE(send);
  RESOLVE(msg_init), RESOLVE(msg_init_data), RESOLVE(msg_send), RESOLVE(msg_recv);
  RESOLVE(msg_close), RESOLVE(msg_move), RESOLVE(msg_data), RESOLVE(msg_size), RESOLVE(msg_more);
#undef RESOLVE
}

int Library::check(int result, const std::string& attempt) const {
  if (result != -1) return result;
  const std::string cause = strerror(errno);
  throw Error("ZeroMQ cannot " + attempt + ": " + cause);
}

bool Frame::receive(void* socket) {
  while (zmq_.msg_recv(&raw_, socket, kDontWait) == -1) {
    if (errno != EINTR) return false;
  }
  return true;
}

}  // namespace distopt::zeromq
