// Sends a message if the process exits with status 0. Python's own exit handlers are not told the status.
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstdlib>
#include <string>

#include "bind.h"

namespace seamline {
namespace {

struct Farewell {
  int socket;
  std::string message;
  int patience_ms;
};

void send_if_clean(int status, void* argument) {
  const std::unique_ptr<Farewell> farewell(static_cast<Farewell*>(argument));
  if (status != 0) return;
  send(farewell->socket, farewell->message.data(), farewell->message.size(), MSG_NOSIGNAL);
  // Were we to hang up first, a reset could overtake the message.
  char ignored[4096];
  pollfd readable{farewell->socket, POLLIN, 0};
  while (poll(&readable, 1, farewell->patience_ms) > 0 && recv(farewell->socket, ignored, sizeof ignored, 0) > 0) {
  }
}

// Keeps a copy of the socket open until the exit.
void send_at_clean_exit(int socket, nb::bytes message, double patience_seconds) {
  auto* farewell = new Farewell{
      fcntl(socket, F_DUPFD_CLOEXEC, 0), {message.c_str(), message.size()}, int(1000 * patience_seconds)};
#ifdef __GLIBC__
  on_exit(send_if_clean, farewell);
#else
  send_if_clean(0, farewell);
#endif
}

}  // namespace

void bind_exit(nb::module_& module) { module.def("send_at_clean_exit", send_at_clean_exit); }

}  // namespace seamline
